"""Which bytes of a KV block a pass writes, and packing them for the way back to RAM."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import KV_BLOCK, ceil_div, kv_head_values, latent_values, padded
from colibri_kernels.cuda.abi import WARP, Launch
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import attention, compressed, sparse
from colibri_kernels.ops.op_list import Op

_KVWriter = (
    attention.AppendKV
    | attention.AppendLatent
    | attention.AppendIndexKeys
    | sparse.AppendRows
    | compressed.AppendCompressed
)


class _Run(NamedTuple):
    """In elements."""

    offset: int
    length: int
    stride: int
    position_stride: int
    group: int = 1


def _runs_of(op: _KVWriter) -> Iterator[_Run]:
    match op:
        case attention.AppendKV(heads=(_, kv_heads, dim)):
            for keys in range(0, kv_heads * kv_head_values(dim), kv_head_values(dim)):
                yield _Run(keys, dim, KV_BLOCK, 1)
                yield _Run(keys + dim * KV_BLOCK, padded(dim), 1, padded(dim))
        case attention.AppendLatent():
            width = latent_values(op.heads.rank, op.heads.rotary)
            yield _Run(0, width, 1, width)
        case attention.AppendIndexKeys():
            yield _Run(0, op.dim, KV_BLOCK, 1)
        case sparse.AppendRows(group=1):  # With a larger group, it overwrites some of these rows.
            for head in range(op.heads):
                yield _Run(head * KV_BLOCK * padded(op.dim), padded(op.dim), 1, padded(op.dim))
        case compressed.AppendCompressed():  # A token that ends no group copies a row that it has not changed.
            yield _Run(0, padded(op.dim), 1, padded(op.dim), op.ratio)


class WrittenKV:
    """What some ops write for each position. `common/layout.py` describes a run."""

    def __init__(self, ops: Iterable[Op]) -> None:
        runs: list[tuple[int, ...]] = []
        self.element_bytes = 0
        self.token_bytes = 0
        self.start = self.stop = 0  # of the part of a block that they lie in
        for op in ops:
            if isinstance(op, _KVWriter):
                self.element_bytes = size = 2 if op.kv.encoding == "f16" else 4
                for offset, count, stride, position_stride, group in _runs_of(op):
                    start = op.kv.offset + size * offset
                    self.start = min(self.start, start) if runs else start
                    self.stop = max(self.stop, start + size * count * ceil_div(KV_BLOCK, group))
                    runs.append((start, count, size * stride, size * position_stride, group, self.token_bytes))
                    self.token_bytes += size * count
        self.runs = np.array(runs, np.int64)

    def gather(self, space: Workspace, out: int) -> Launch:
        """`out` gets `token_bytes` for each token."""
        location = (space.block_tables, space.positions)
        arguments = (space.constant(self.runs), self.element_bytes // 2, *location, out, self.token_bytes)
        return Launch("gather_kv", (space.tokens, len(self.runs), 1), WARP, arguments)
