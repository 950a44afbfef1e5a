"""Qwen's hyper-connections: the residual is several streams, and each sublayer reads a mix of them and adds to all."""

from typing import NamedTuple, Protocol, Self

import numpy as np

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import DenseWeights, Sublayer
from colibri_kernels.common.layout import padded
from colibri_kernels.ops import Buffer, OpList, dense, streams


class Streams(NamedTuple):
    number: int
    dim: int  # of each
    rank: int  # of the matrices that mix them
    eps: float
    norm_offset: float

    @property
    def width(self) -> int:
        return self.number * self.dim


class StreamNorm(NamedTuple):
    """An RMS norm of each stream apart."""

    norm: RmsNorm  # with the weights of all streams
    streams: int

    @classmethod
    def of(cls, weights: DenseWeights, name: str, sizes: Streams) -> Self:
        norm = RmsNorm(weights.vector(f"{name}.weight", sizes.width), sizes.eps)
        return cls(norm.plus(sizes.norm_offset), sizes.number)

    @classmethod
    def shared(cls, norm: RmsNorm, streams: int) -> Self:
        """With the same weights for each."""
        return cls(norm._replace(weight=np.tile(norm.weight, streams)), streams)

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed streams") -> Buffer:
        normed = ops.activations(into, len(self.norm.weight))._replace(rows=ops.outputs if only_outputs else ops.tokens)
        ops.add(streams.NormStreams(x, self.streams, *self.norm, normed, only_outputs))
        return normed


class StreamMixer:
    """It takes the place of a norm. With `has_gates`, it also says how much of the output each stream gets."""

    def __init__(self, weights: DenseWeights, name: str, sizes: Streams, has_gates: bool = True) -> None:
        self._sizes = sizes
        self.dim = sizes.dim
        self._norm = StreamNorm.of(weights, f"{name}.hc_norm", sizes)
        self._up = weights.matrix(f"{name}.input_mix_weight_up.weight", sizes.width, sizes.rank)
        if f"{name}.down_and_inject.weight" in weights:  # a GGUF may join them
            self._down = [weights.matrix(f"{name}.down_and_inject.weight", sizes.rank + sizes.number, sizes.width)]
            self._gates_column = sizes.rank
        else:
            self._down = [weights.matrix(f"{name}.input_mix_weight_down.weight", sizes.rank, sizes.width)]
            self._gates_column = padded(sizes.rank)
            if has_gates:
                self._down.append(weights.matrix(f"{name}.block_inject_weight.weight", sizes.number, sizes.width))

    def _gates(self, rows: int, into: str = "normed") -> Buffer:
        """Where `record` leaves them, after the values of low rank."""
        return Buffer(f"gates beside {into}", rows, sum(padded(matrix.rows) for matrix in self._down))

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        sizes = self._sizes
        normed = self._norm.record(ops, x, only_outputs)
        projected = self._gates(normed.rows, into)
        low_rank = ops.activations("low rank", sizes.rank)._replace(rows=normed.rows)
        mixed = ops.activations(into, sizes.dim)._replace(rows=normed.rows)
        ops.add(dense.Matmul(self._down, normed, projected))
        ops.add(streams.Silu(projected, sizes.rank, float(sizes.number), low_rank))
        shares = ops.matmul("shares of streams", [self._up], low_rank)
        ops.add(streams.MixStreams(normed, shares, sizes.number, sizes.dim, mixed))
        return mixed

    def add_output(self, ops: OpList, output: Buffer, total: Buffer) -> None:
        ops.add(
            streams.AddToStreams(
                output, self._gates(ops.tokens), self._gates_column, self._sizes.number, self.dim, total
            )
        )


class Mixer(Protocol):
    dim: int

    def add_output(self, ops: OpList, output: Buffer, total: Buffer) -> None:
        """Add a sublayer's output to the streams, by the gates that came with its input."""


class HyperConnection(NamedTuple):
    """A sublayer that has `mixer` in place of its norm."""

    sublayer: Sublayer
    mixer: Mixer

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        output = ops.buffer("sublayer's output", padded(self.mixer.dim))
        ops.add(dense.Clear(output))
        self.sublayer.record(ops, residual, scale, output)
        self.mixer.add_output(ops, output, total)
