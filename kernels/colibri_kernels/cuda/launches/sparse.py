"""The launches of sparse attention by groups of positions."""

from colibri_kernels.common.layout import LANES, ceil_div, padded
from colibri_kernels.cuda.abi import SCORED_GROUPS, WARP, Launch
from colibri_kernels.cuda.launches import attention
from colibri_kernels.cuda.launches.attention import CachedRows, location_of
from colibri_kernels.cuda.launches.products import rows_of
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import sparse

_LIBRARY = "sparse"


def append_rows(space: Workspace, op: sparse.AppendRows) -> list[Launch]:
    arguments = (space.address(op.x) + 4 * op.first, op.x.width, op.dim, op.group, *location_of(space, op.kv))
    return [Launch(f"{op.kv.encoding}_append_rows", (space.tokens, op.heads, 1), WARP, arguments, _LIBRARY)]


def average_rows(space: Workspace, op: sparse.AverageRows) -> list[Launch]:
    arguments = (op.group, *location_of(space, op.kv), *rows_of(space, op.out))
    return [Launch(f"{op.kv.encoding}_average_rows", (space.tokens, 1, 1), WARP, arguments, _LIBRARY)]


def select_groups(space: Workspace, op: sparse.SelectGroups) -> list[Launch]:
    queries = (*rows_of(space, op.queries), op.heads.queries, op.heads.dim, op.out.group)

    def score(first: int, tokens: int, keys: int) -> Launch:
        blocks = (tokens, ceil_div(space.context // op.out.group, SCORED_GROUPS), 1)
        arguments = (*queries, *location_of(space, op.kv), op.out.size, first, keys, space.context)
        return Launch(f"{op.kv.encoding}_score_groups", blocks, SCORED_GROUPS * LANES, arguments, _LIBRARY)

    return attention.select(space, op.out, score)


def attend_rows(space: Workspace, op: sparse.AttendRows) -> list[Launch]:
    heads, kv_heads, dim = op.heads
    cache = CachedRows(op.values, op.keys, kv_heads, padded(dim), dim)
    return attention.attend_rows(space, op.queries, heads, cache, op.selection, op.scale, op.out)
