"""Manifold-constrained hyper-connections (mHC), as in DeepSeek V4.

The residual is several streams. A sublayer reads a weighted sum of them and adds to each, while a doubly stochastic
matrix mixes them. All those weights are computed from the streams.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from colibri_client.layers.norm import RmsNorm, unweighted_norm
from colibri_client.layers.parts import DenseWeights, Layer, Sublayer
from colibri_client.layers.streams import HyperConnection
from colibri_kernels.common.layout import padded, zero_padded
from colibri_kernels.ops import Buffer, OpList, dense, streams


class SinkhornStreams(NamedTuple):
    number: int
    dim: int  # of each
    iterations: int
    eps: float  # of the gates


def _normed_sum(
    ops: OpList, x: Buffer, gates: Buffer, sizes: SinkhornStreams, norm: RmsNorm, only_outputs: bool, into: str
) -> Buffer:
    summed = ops.buffer("sum of streams", padded(sizes.dim))
    ops.add(streams.SumStreams(x, gates, sizes.number, sizes.dim, summed))
    return norm.record(ops, summed, only_outputs, into)


class SinkhornMixer:
    """It stands before a norm, and takes its place. The one before the head has only the gates of its input."""

    def __init__(
        self, weights: DenseWeights, prefix: str, sizes: SinkhornStreams, norm: RmsNorm, is_final: bool = False
    ) -> None:
        counts = [sizes.number] if is_final else [sizes.number, sizes.number, sizes.number**2]
        self.dim = sizes.dim
        self._sizes = sizes
        self._norm = norm
        self._norm_of_all = unweighted_norm(sizes.number * sizes.dim, norm.eps)
        self._matrix = weights.matrix(f"{prefix}fn", sum(counts), sizes.number * sizes.dim)
        self._scales = weights.vector(f"{prefix}scale", len(counts)).repeat(counts)
        self._biases = weights.vector(f"{prefix}base", sum(counts))

    def _gates(self, ops: OpList, into: str = "normed") -> Buffer:
        return ops.buffer(f"stream gates beside {into}", padded(self._matrix.rows))

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        sizes = self._sizes
        gates = self._gates(ops, into)
        ops.add(dense.Matmul([self._matrix], self._norm_of_all.record(ops, x, into="normed streams"), gates))
        ops.add(streams.GateStreams(gates, sizes.number, self._scales, self._biases, sizes.iterations, sizes.eps))
        return _normed_sum(ops, x, gates, sizes, self._norm, only_outputs, into)

    def add_output(self, ops: OpList, output: Buffer, total: Buffer) -> None:
        ops.add(streams.RemixStreams(output, self._gates(ops), self._sizes.number, self.dim, total))


class MeanOfStreams(NamedTuple):
    """A norm of the streams' mean."""

    sizes: SinkhornStreams
    norm: RmsNorm

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        shares = zero_padded(np.full(self.sizes.number, 1 / self.sizes.number, np.float32))
        gates = ops.buffer("equal gates", len(shares))
        ops.add(dense.Clear(gates))
        ops.add(dense.AddBias(shares, gates))
        return _normed_sum(ops, x, gates, self.sizes, self.norm, only_outputs, into)


def hyper_connected(
    layer: Layer, sizes: SinkhornStreams, attention: Callable[[Layer], Sublayer], mlp: Callable[[Layer], Sublayer]
) -> list[Sublayer]:
    """A layer's two sublayers, each with a mixer in place of its norm."""
    prefixes = {"input_layernorm": "attn_hc.", "post_attention_layernorm": "ffn_hc."}
    mixers = {
        norm: SinkhornMixer(layer.parts.weights, layer.name_of(prefix), sizes, layer.norm(norm))
        for norm, prefix in prefixes.items()
    }
    mixed = dataclasses.replace(layer, replaced_norms=mixers)
    return [
        HyperConnection(build(mixed), mixer) for build, mixer in zip((attention, mlp), mixers.values(), strict=True)
    ]
