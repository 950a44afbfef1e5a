"""Attention residuals. Layers form blocks, and the residual holds only the sum of the latest block's outputs.

A sublayer's input is then a mean of the finished blocks and that sum, each normed, and weighted by a learned query.
"""

from typing import NamedTuple

import numpy as np

from colibri_client.layers.norm import RmsNorm, unweighted_norm
from colibri_client.layers.parts import Layer
from colibri_kernels.common.layout import Floats1D, padded, zero_padded
from colibri_kernels.ops import Buffer, OpList, block_residuals, dense

_NORM_EPS = 1e-6


class Blocks(NamedTuple):
    """Normed sums, side by side."""

    name: str
    capacity: int
    dim: int

    def buffer(self, ops: OpList) -> Buffer:
        return ops.buffer(self.name, self.capacity * padded(self.dim))

    def store(self, ops: OpList, residual: Buffer, number: int) -> None:
        first = number * padded(self.dim)
        ops.add(dense.Copy(residual, self.dim, self.buffer(ops), first))
        unweighted_norm(self.dim, _NORM_EPS).record_in_place(ops, self.buffer(ops), first)

    def mix(self, ops: OpList, count: int, query: Floats1D, into: str) -> Buffer:
        """Of the first `count`."""
        mixed = ops.buffer(into, padded(self.dim))
        ops.add(block_residuals.AttendToBlocks(self.buffer(ops), count, zero_padded(query), self.dim**-0.5, mixed))
        return mixed

    def copy(self, ops: OpList, numbers: range, name: str) -> "Blocks":
        copied = Blocks(name, len(numbers), self.dim)
        columns = np.arange(numbers.start * padded(self.dim), numbers.stop * padded(self.dim))
        ops.add(dense.Gather(self.buffer(ops), columns, copied.buffer(ops)))
        return copied


class NormOfBlocks(NamedTuple):
    """What the head reads: a norm of the mix of all blocks, of which the residual is the last."""

    blocks: Blocks
    query: Floats1D
    norm: RmsNorm

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        self.blocks.store(ops, x, self.blocks.capacity - 1)
        return self.norm.record(
            ops, self.blocks.mix(ops, self.blocks.capacity, self.query, "mixed"), only_outputs, into
        )


class MessageGate:
    """In a loop's later passes, it blends an input with a message: a mix of the last pass's blocks."""

    def __init__(self, layer: Layer, name: str, query: Floats1D, rank: int) -> None:
        self._query = query
        self._norm = unweighted_norm(layer.dim, layer.eps)
        self._down = layer.matrix(f"{name}.down", rank, 2 * layer.dim)
        self._gates = [layer.matrix(f"{name}.{each}", layer.dim, rank) for each in ("forget", "gain")]

    def record(self, ops: OpList, x: Buffer, last_pass: Blocks) -> Buffer:
        dim, rank = last_pass.dim, self._down.rows
        message = last_pass.mix(ops, last_pass.capacity, self._query, "message")
        joined = ops.activations("joined", 2 * dim)
        low_rank = ops.activations("low rank", rank)
        gated = ops.buffer("gated input", x.width)
        ops.add(dense.Copy(x, dim, joined))
        ops.add(dense.Copy(message, dim, joined, dim))
        self._norm.record_in_place(ops, joined, 0, 2)
        ops.add(dense.Quantize(joined, 2 * dim))
        ops.add(dense.Copy(ops.matmul("message latents", [self._down], joined), rank, low_rank))
        ops.add(dense.Quantize(low_rank, rank))
        ops.add(block_residuals.GateMessage(x, message, ops.matmul("message gates", self._gates, low_rank), gated))
        return gated
