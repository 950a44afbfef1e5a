"""The launches of attention to compressed state."""

from colibri_kernels.common.layout import LANES, ceil_div
from colibri_kernels.cuda.abi import ATTENTION_QUERIES, ATTENTION_THREADS, SCORED_GROUPS, WARP, Launch
from colibri_kernels.cuda.launches import attention
from colibri_kernels.cuda.launches.attention import location_of
from colibri_kernels.cuda.launches.dense import by_column
from colibri_kernels.cuda.launches.products import rows_of
from colibri_kernels.cuda.launches.recurrent import state_of
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import compressed
from colibri_kernels.ops.attention import NO_WINDOW

_LIBRARY = "compressed"


def compress(space: Workspace, op: compressed.Compress) -> list[Launch]:
    groups = (space.constant(op.biases), len(op.biases), int(op.overlaps), space.positions)
    arguments = (*rows_of(space, op.x), space.tokens, op.dim, *groups, *state_of(space, op.state_offset))
    return [by_column("compress", 1, op.out.width, *arguments, *rows_of(space, op.out), library=_LIBRARY)]


def pool_rows(space: Workspace, op: compressed.PoolRows) -> list[Launch]:
    stored = (*location_of(space, op.values), op.gates.offset)
    arguments = (space.constant(op.biases), len(op.biases), *stored, *rows_of(space, op.out))
    return [by_column(f"{op.values.encoding}_pool_rows", space.tokens, op.out.width, *arguments, library=_LIBRARY)]


def append(space: Workspace, op: compressed.AppendCompressed) -> list[Launch]:
    arguments = (*rows_of(space, op.x), op.dim, op.ratio, *location_of(space, op.kv))
    return [Launch(f"{op.kv.encoding}_append_compressed", (space.tokens, 1, 1), WARP, arguments, _LIBRARY)]


def select(space: Workspace, op: compressed.SelectCompressed) -> list[Launch]:
    queries = (*rows_of(space, op.queries), *rows_of(space, op.head_weights), op.heads.queries, op.heads.dim)

    def score(first: int, tokens: int, keys: int) -> Launch:
        blocks = (tokens, ceil_div(space.context // op.out.group, SCORED_GROUPS), 1)
        arguments = (*queries, op.out.group, *location_of(space, op.kv), op.out.size, first, keys, space.context)
        return Launch(f"{op.kv.encoding}_score_compressed", blocks, SCORED_GROUPS * LANES, arguments, _LIBRARY)

    return attention.select(space, op.out, score)


def attend(space: Workspace, op: compressed.AttendCompressed) -> list[Launch]:
    heads, _, dim = op.heads
    selected, limit = (space.addresses(op.selection)[0], op.selection.size) if op.selection else (0, NO_WINDOW)
    most_rows = min(op.window, space.context) + (min(limit, space.context) // op.ratio if op.ratio else 0)
    splits = attention.splits_for(space, heads, dim, most_rows)
    last_rows = space.scratch("last rows", 8 * space.tokens)
    sinks = space.constant(op.sinks)
    arguments = (
        *(*rows_of(space, op.queries), space.tokens, heads, dim),
        *(*location_of(space, op.recent), op.window, op.compressed.offset, op.ratio, selected, limit),
        *(sinks, op.scale, splits.partials, last_rows, *rows_of(space, op.out)),
    )
    blocks = (space.tokens, ceil_div(heads, ATTENTION_QUERIES), splits.blocks)
    launch = Launch(f"{op.recent.encoding}_attend_compressed", blocks, ATTENTION_THREADS, arguments, _LIBRARY)
    visibility = attention.Visibility(last_rows, NO_WINDOW, NO_WINDOW, sinks)
    return [launch, *attention.finish(space, splits, heads, dim, visibility, op.out)]
