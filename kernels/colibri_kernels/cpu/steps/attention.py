"""The steps of attention: rotary positions, grouped queries, latents, and choosing what to attend to."""

from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import (
    MAX_ITEM_HEADS,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    ceil_div,
    partial_values,
    zeros,
)
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.dense import NO_ROWS, Matrix, quantize
from colibri_kernels.ops.attention import NO_WINDOW, Heads, LatentHeads

# A batch of few tokens cuts each one's positions into parts, to make at least this many work items.
_INDEX_ITEMS = 8
_FEW_TOKENS, _FEW_HEADS = 16, 4  # and puts only so many heads in a work item of `attend_rows`


class KVLocation(NamedTuple):
    """Where one layer keeps the KV state of a batch's tokens."""

    encoding: str  # "f16" or "f32"
    tables: Ints1D  # for each token, the address of its sequence's block table
    positions: Ints1D
    layer_offset: int  # in bytes, inside each block

    @property
    def arguments(self) -> tuple[Ints1D, Ints1D, int]:
        """The fields that kernels take. The encoding is part of a kernel's name."""
        return self.tables, self.positions, self.layer_offset


def fill_rope_table(
    program: Program, positions: Ints1D, frequencies: Floats1D, gain: float, out: Floats2D, shift: int = 0
) -> None:
    """Write a row for each token: the cosines of its RoPE angles, then their sines."""
    axes = np.zeros(len(frequencies), np.int64)
    program.add("fill_rope_table", len(out), positions.reshape(-1, 1), axes, shift, frequencies, gain, out)


def fill_rope_table_by_axis(
    program: Program, positions: Ints2D, axes: Ints1D, frequencies: Floats1D, gain: float, out: Floats2D
) -> None:
    """The same, where a token has several positions. `axes` says which one each pair takes."""
    program.add("fill_rope_table", len(out), positions, axes, 0, frequencies, gain, out)


def fill_log_scales(program: Program, positions: Ints1D, floor: int, alpha: float, out: Floats2D) -> None:
    program.add("fill_log_scales", len(positions), positions, floor, alpha, out, library="clipping")


def clip_heads(program: Program, x: Floats2D, gains: Floats2D, limit: float, scales: Floats2D) -> None:
    program.add("clip_heads", len(x), x, gains, limit, scales, library="clipping")


def rotate(
    program: Program, x: Floats2D, first: int, heads: int, stride: int, rope_table: Floats2D, is_interleaved: bool
) -> None:
    """Apply RoPE in place to `heads` heads that lie `stride` columns apart, from column `first`."""
    program.add("rotate", len(x), x, first, heads, stride, rope_table, int(is_interleaved))


def append(
    program: Program,
    qkv: Floats2D,
    rope_table: Floats2D,
    heads: Heads,
    location: KVLocation,
    is_interleaved: bool = False,
) -> None:
    """Rotate queries and keys by `rope_table`, and store the keys and values."""
    program.add(
        f"{location.encoding}_append",
        heads.kv * len(qkv),
        qkv,
        rope_table,
        int(is_interleaved),
        *heads,
        *location.arguments,
    )


def partials_for(splits: int, queries: int, dim: int) -> Floats2D:
    """Allocate scratch for the partial results of split-KV attention. With 0 splits, it is not used."""
    return zeros((splits * queries, partial_values(dim)))


def attend(
    program: Program,
    qkv: Floats2D,
    heads: Heads,
    location: KVLocation,
    window: int,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
    sinks: Floats2D = NO_ROWS,
    relative_states: Floats2D = NO_ROWS,
    relative_table: Floats2D = NO_ROWS,
    last_positions: Ints1D | None = None,
) -> None:
    """Causal attention over the latest `window` positions. `out` gets rows of activations.

    Any `sinks` have a row for each token, or one for all. With `last_positions`, and no `partials`, a token also sees
    the later ones up to its own entry there.
    """
    queries = len(qkv) * heads.queries
    splits = len(partials) // queries
    items = heads.kv * (splits or len(qkv))
    last_positions = location.positions if last_positions is None else last_positions
    scoring = (last_positions, window, scale, sinks, relative_states, relative_table)
    program.add(f"{location.encoding}_attend", items, qkv, *heads, *location.arguments, *scoring, partials, out)
    if len(partials):
        visibility = (location.positions, window, NO_WINDOW, sinks)
        program.add("merge_splits", queries, partials, heads.queries, heads.dim, *visibility, heads.dim, out)
    quantize(program, out, heads.queries * heads.dim)


def append_latent(program: Program, latents: Floats2D, heads: LatentHeads, location: KVLocation) -> None:
    program.add(
        f"{location.encoding}_append_latent", len(latents), latents, heads.rank, heads.rotary, *location.arguments
    )


def absorb(program: Program, up: Matrix, queries: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """Absorb the key projection into the queries. `out` gets a row for each head of each token."""
    items = ceil_div(len(queries), TOKEN_BLOCK) * heads.queries
    program.add("absorb", items, np.array(up.describe()), queries, heads.queries, heads.nope, heads.rotary, out)


def absorb_transposed(
    program: Program, keys: Matrix, queries: Floats2D, heads: LatentHeads, parts: Floats2D, out: Floats2D
) -> None:
    """The same, with each head's key rows stored transposed. `parts` is scratch: activations for each row of `out`."""
    items = ceil_div(len(queries), TOKEN_BLOCK) * heads.queries
    by_token = out.reshape(len(queries), -1)
    program.add("separate_queries", len(out), queries, heads.nope, heads.rotary, parts, out)
    program.add("linear_by_head", items, np.array(keys.describe()), parts, 0, out.shape[1], by_token)


class CachedRows(NamedTuple):
    """A cache with a row of `width` columns for each position of each head. A value is the first `dim` of a row."""

    values: KVLocation
    keys_offset: int
    heads: int
    width: int
    dim: int


def item_heads_for(tokens: int) -> int:
    return _FEW_HEADS if tokens <= _FEW_TOKENS else MAX_ITEM_HEADS


def attend_rows(
    program: Program,
    queries: Floats2D,
    heads: int,
    cache: CachedRows,
    selected: Ints2D | None,
    group: int,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
) -> None:
    """`queries` and `out` have a row for each token, or one for each of its heads. `out` gets activations."""
    tokens = len(cache.values.positions)
    is_by_head = len(queries) > tokens
    query_stride, out_stride = (queries.shape[1], out.shape[1]) if is_by_head else (cache.dim, cache.dim)
    item_heads = item_heads_for(tokens)
    parts = max(1, len(partials) // (tokens * heads))
    listed = np.zeros((0, 0), np.int64) if selected is None else selected
    results = out.reshape(tokens, -1)
    program.add(
        f"{cache.values.encoding}_attend_rows",
        tokens * parts * cache.heads * ceil_div(heads // cache.heads, item_heads),
        *(queries.reshape(tokens, -1), query_stride, heads, cache.heads, item_heads),
        *(cache.width, cache.dim, *cache.values.arguments, cache.keys_offset),
        *(listed, group, scale, partials, results, out_stride),
    )
    if len(partials):
        visibility = (cache.values.positions, NO_WINDOW, listed.shape[1] or NO_WINDOW, NO_ROWS)
        program.add("merge_splits", tokens * heads, partials, heads, cache.dim, *visibility, out_stride, results)
    quantize(program, out, cache.dim if is_by_head else heads * cache.dim)


def attend_latent(
    program: Program,
    absorbed: Floats2D,
    heads: LatentHeads,
    location: KVLocation,
    selected: Ints2D | None,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
    group: int = 1,
) -> None:
    """`out` has a row of activations for each row of `absorbed`. Positions were selected in groups of `group`."""
    cache = CachedRows(location, location.layer_offset, 1, absorbed.shape[1], heads.rank)
    attend_rows(program, absorbed, heads.queries, cache, selected, group, scale, partials, out)


def expand(program: Program, up: Matrix, latents: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """Project each head's attended latent to its value. A head's value rows are its last in `up`."""
    items = ceil_div(len(out), TOKEN_BLOCK) * heads.queries
    skipped = up.rows // heads.queries - heads.value
    program.add("linear_by_head", items, np.array(up.describe()), latents, skipped, heads.value, out)
    quantize(program, out, heads.queries * heads.value)


def append_index(program: Program, keys: Floats2D, dim: int, location: KVLocation) -> None:
    program.add(f"{location.encoding}_append_index", len(keys), keys, dim, *location.arguments)


def append_rows(
    program: Program, x: Floats2D, first: int, heads: int, dim: int, group: int, location: KVLocation
) -> None:
    arguments = (x, first, heads, dim, group, *location.arguments)
    program.add(f"{location.encoding}_append_rows", len(x), *arguments, library="sparse")


def average_rows(program: Program, group: int, location: KVLocation, out: Floats2D) -> None:
    """A row of `out` is as wide as a stored one."""
    program.add(f"{location.encoding}_average_rows", len(out), group, *location.arguments, out, library="sparse")


class Selector:
    """Each token's best positions, in order. A token with no more than `size` has nothing listed."""

    def __init__(self, tokens: int, size: int, group: int = 1) -> None:
        self.positions = zeros((tokens, size), np.int64)
        self._heaps = zeros((tokens * ceil_div(_INDEX_ITEMS, tokens), size // group), np.int64)
        self._group = group

    def choose(
        self, program: Program, queries: Floats2D, weights: Floats2D, heads: Heads, location: KVLocation
    ) -> None:
        scoring = (queries, weights, heads.queries, heads.dim, *location.arguments)
        program.add(f"{location.encoding}_score_positions", len(self._heaps), *scoring, self._heaps)
        self._select(program, location)

    def choose_groups(self, program: Program, queries: Floats2D, heads: Heads, location: KVLocation) -> None:
        scoring = (queries, heads.queries, heads.dim, self._group, *location.arguments)
        program.add(f"{location.encoding}_score_groups", len(self._heaps), *scoring, self._heaps, library="sparse")
        self._select(program, location)

    def choose_compressed(
        self, program: Program, queries: Floats2D, weights: Floats2D, heads: Heads, location: KVLocation
    ) -> None:
        scoring = (queries, weights, heads.queries, heads.dim, self._group, *location.arguments, self._heaps)
        program.add(f"{location.encoding}_score_compressed", len(self._heaps), *scoring, library="compressed")
        self._select(program, location)

    def _select(self, program: Program, location: KVLocation) -> None:
        program.add(
            "select_positions", len(self.positions), self._heaps, location.positions, self._group, self.positions
        )
