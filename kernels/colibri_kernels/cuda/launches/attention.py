"""The launches of attention's ops."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import KV_SPLIT, activation_width, ceil_div, padded, partial_values
from colibri_kernels.cuda.abi import ABSORB_TOKENS, ATTENTION_QUERIES, ATTENTION_THREADS, SELECT_THREADS, WARP, Launch
from colibri_kernels.cuda.launches.dense import by_column, quantize
from colibri_kernels.cuda.launches.products import Part, Rows, decode_rows, optional_rows, product, rows_of
from colibri_kernels.cuda.tuning import INDEX_SCORE_BYTES, ROW_THREADS, SPLIT_KV_BYTES, SPLIT_KV_MAX_TOKENS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import Buffer, attention, dense
from colibri_kernels.ops.attention import NO_WINDOW, KVRegion, Selection


def location_of(space: Workspace, region: KVRegion) -> tuple[int, int, int]:
    return space.block_tables, space.positions, region.offset


class Splits(NamedTuple):
    """How many of attention's splits are computed in parallel, and where their partial results go."""

    blocks: int = 1
    partials: int = 0  # with none, a block of threads takes all splits in turn


class Visibility(NamedTuple):
    """What `merge_splits` needs, to know which splits and sinks a query has."""

    positions: int
    window: int
    max_positions: int
    sinks: int = 0
    sinks_width: int = 0  # 0 if all tokens share them


def splits_for(space: Workspace, heads: int, dim: int, most_rows: int) -> Splits:
    count = ceil_div(most_rows, KV_SPLIT)
    nbytes = 4 * count * space.tokens * heads * partial_values(dim)
    if space.tokens > SPLIT_KV_MAX_TOKENS or nbytes > SPLIT_KV_BYTES:
        return Splits()
    return Splits(count, space.scratch(("partials", nbytes), nbytes))


def finish(space: Workspace, splits: Splits, heads: int, dim: int, visibility: Visibility, out: Buffer) -> list[Launch]:
    """Make activations of attention's results."""
    row_heads = heads * space.tokens // out.rows
    if not splits.partials:
        return quantize(space, dense.Quantize(out, row_heads * dim))
    arguments = (splits.partials, space.tokens * heads, heads, dim, *visibility, *rows_of(space, out), row_heads)
    return [Launch("merge_splits", (out.rows, ceil_div(row_heads * dim, WARP), 1), WARP, arguments)]


def clip_heads(space: Workspace, op: attention.ClipHeads) -> list[Launch]:
    heads, dim = op.gains.shape
    arguments = (*rows_of(space, op.x), space.constant(op.gains), dim, op.limit, *optional_rows(space, op.scales))
    return [Launch("clip_heads", (op.x.rows, heads, 1), WARP, arguments, "clipping")]


def rotate(space: Workspace, op: attention.Rotate) -> list[Launch]:
    pairs = op.table.width // 2
    x = (space.address(op.x) + 4 * op.first, op.x.width)
    arguments = (*x, op.heads, op.stride, space.address(op.table), pairs, int(op.is_interleaved))
    return [by_column("rotate", op.x.rows, op.heads * pairs, *arguments)]


def append(space: Workspace, op: attention.AppendKV) -> list[Launch]:
    table = optional_rows(space, op.table)
    pairs = table.width // 2
    rope = (table.address, pairs, int(op.is_interleaved))
    arguments = (*rows_of(space, op.qkv), *rope, *op.heads, *location_of(space, op.kv))
    blocks = (space.tokens, op.heads.queries + op.heads.kv, 1)
    return [Launch(f"{op.kv.encoding}_append", blocks, padded(pairs or op.heads.dim // 2 or 1), arguments)]


def attend(space: Workspace, op: attention.Attend) -> list[Launch]:
    heads, kv_heads, dim = op.heads
    group = heads // kv_heads
    queries = (*rows_of(space, op.qkv), space.tokens, heads, group, dim)
    splits = Splits() if op.sees_ahead else splits_for(space, heads, dim, space.context)
    results = (splits.partials, *rows_of(space, op.out))
    sinks = Rows(space.constant(op.sinks), 0) if isinstance(op.sinks, np.ndarray) else optional_rows(space, op.sinks)
    table = (0, 0, 0) if op.relative_table is None else (space.constant(op.relative_table), *op.relative_table.shape)
    last_positions = space.last_positions if op.sees_ahead else space.positions
    scoring = (last_positions, op.window, op.scale, *sinks, *optional_rows(space, op.relative_states), *table)
    arguments = (*queries, *location_of(space, op.kv), *scoring, *results)
    blocks = (ceil_div(space.tokens * group, ATTENTION_QUERIES), kv_heads, splits.blocks)
    launch = Launch(f"{op.kv.encoding}_attend", blocks, ATTENTION_THREADS, arguments)
    visibility = Visibility(space.positions, op.window, NO_WINDOW, *sinks)
    return [launch, *finish(space, splits, heads, dim, visibility, op.out)]


def append_latent(space: Workspace, op: attention.AppendLatent) -> list[Launch]:
    arguments = (*rows_of(space, op.latents), op.heads.rank, op.heads.rotary, *location_of(space, op.kv))
    return [Launch(f"{op.kv.encoding}_append_latent", (space.tokens, 1, 1), WARP, arguments)]


def absorb_keys(space: Workspace, op: attention.AbsorbKeys) -> list[Launch]:
    if op.is_transposed:
        return _absorb_transposed(space, op)
    heads, rank, nope, rotary, _ = op.heads
    key_rows = np.arange(heads)[:, None] * (op.weight.rows // heads) + np.arange(nope)
    keys = rows_of(space, Buffer("decoded key rows", key_rows.size, padded(rank)))
    decoding = decode_rows(space, op.weight, space.constant(key_rows), key_rows.size, 1.0, keys)
    sizes = (space.tokens, heads, nope, rotary, rank)
    arguments = (keys.address, *rows_of(space, op.queries), *sizes, space.address(op.out))
    return [decoding, Launch("absorb", (ceil_div(space.tokens, ABSORB_TOKENS), heads, 1), ROW_THREADS, arguments)]


def _absorb_transposed(space: Workspace, op: attention.AbsorbKeys) -> list[Launch]:
    heads, rank, nope, rotary, _ = op.heads
    x = rows_of(space, Buffer(f"unrotated queries of {op.heads}", op.out.rows, activation_width(nope)))
    out = rows_of(space, op.out)
    arguments = (*rows_of(space, op.queries), heads, nope, rotary, *x, *out)
    weight = space.on_card(op.weight)
    parts = [Part(weight, head * rank, rank, rank, head * x.width, head * out.width) for head in range(heads)]
    by_token = (Rows(x.address, heads * x.width), Rows(out.address, heads * out.width))
    separating = Launch("separate_queries", (space.tokens, heads, 1), WARP, arguments)
    return [separating, *product(space, parts, space.tokens, *by_token)]


class CachedRows(NamedTuple):
    """A cache with a row of `width` columns for each position of each head. A value is the first `dim` of a row."""

    values: KVRegion
    keys: KVRegion
    heads: int
    width: int
    dim: int


def attend_rows(
    space: Workspace, q: Buffer, heads: int, cache: CachedRows, selection: Selection | None, scale: float, out: Buffer
) -> list[Launch]:
    """`q` and `out` have a row for each token, or one for each of its heads."""
    by_token = q.rows // space.tokens
    query_stride, out_stride = (q.width, out.width) if by_token > 1 else (cache.dim, cache.dim)
    selected, limit, group = (space.addresses(selection)[0], *selection) if selection else (0, NO_WINDOW, 1)
    sharing = heads // cache.heads
    splits = splits_for(space, heads, cache.dim, min(space.context, limit))
    arguments = (
        *(space.address(q), by_token * q.width, query_stride, space.tokens, heads, sharing),
        *(cache.width, cache.dim, *location_of(space, cache.values), cache.keys.offset),
        *(selected, limit, group, scale),
        *(splits.partials, space.address(out), by_token * out.width, out_stride),
    )
    blocks = (space.tokens, cache.heads * ceil_div(sharing, ATTENTION_QUERIES), splits.blocks)
    launch = Launch(f"{cache.values.encoding}_attend_rows", blocks, ATTENTION_THREADS, arguments)
    return [launch, *finish(space, splits, heads, cache.dim, Visibility(space.positions, NO_WINDOW, limit), out)]


def attend_latent(space: Workspace, op: attention.AttendLatent) -> list[Launch]:
    cache = CachedRows(op.kv, op.kv, 1, op.queries.width, op.heads.rank)
    return attend_rows(space, op.queries, op.heads.queries, cache, op.selection, op.scale, op.out)


def expand_values(space: Workspace, op: attention.ExpandValues) -> list[Launch]:
    heads = op.heads.queries
    size = op.heads.value
    weight = space.on_card(op.weight)
    head_rows = weight.rows // heads
    width = op.latents.width
    parts = [
        Part(weight, (head + 1) * head_rows - size, size, size, head * width, head * size) for head in range(heads)
    ]
    by_token = Rows(space.address(op.latents), heads * width)
    products = product(space, parts, space.tokens, by_token, rows_of(space, op.out))
    return products + quantize(space, dense.Quantize(op.out, heads * size))


def append_index_keys(space: Workspace, op: attention.AppendIndexKeys) -> list[Launch]:
    arguments = (*rows_of(space, op.keys), op.dim, *location_of(space, op.kv))
    return [Launch(f"{op.kv.encoding}_append_index", (space.tokens, 1, 1), WARP, arguments)]


def select(space: Workspace, selection: Selection, score: Callable[[int, int, int], Launch]) -> list[Launch]:
    """`score` is given a first token, a number of tokens, and where a row of `space.context` keys for each goes."""
    context = space.context
    if context <= selection.size:
        return []
    at_once = min(space.tokens, max(1, INDEX_SCORE_BYTES // (4 * context)))
    keys = space.scratch("keys of positions", 4 * at_once * context)
    launches = []
    for first in range(0, space.tokens, at_once):
        tokens = min(at_once, space.tokens - first)
        selecting = (keys, context, space.positions, *selection, first, *space.addresses(selection))
        launches += [score(first, tokens, keys), Launch("select_positions", (tokens, 1, 1), SELECT_THREADS, selecting)]
    return launches


def select_positions(space: Workspace, op: attention.SelectPositions) -> list[Launch]:
    queries = (*rows_of(space, op.queries), *rows_of(space, op.head_weights), op.heads.queries, op.heads.dim)

    def score(first: int, tokens: int, keys: int) -> Launch:
        arguments = (*queries, *location_of(space, op.kv), op.out.size, first, keys, space.context)
        return by_column(f"{op.kv.encoding}_score_positions", tokens, space.context, *arguments)

    return select(space, op.out, score)
