"""An encoder's sublayers, as in BERT. Each has biases, and a layer norm after it joins the residual."""

from typing import NamedTuple, Self

import numpy as np

from colibri_client.layers.parts import DenseWeights, Layer
from colibri_kernels.common.layout import Floats1D, zero_padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense, encoder
from colibri_kernels.ops.attention import Heads, KVRegion


class LayerNorm(NamedTuple):
    weight: Floats1D
    bias: Floats1D
    eps: float

    @classmethod
    def load(cls, weights: DenseWeights, name: str, dim: int, eps: float) -> Self:
        return cls(weights.vector(f"{name}.weight", dim), weights.vector(f"{name}.bias", dim), eps)

    def record(self, ops: OpList, x: Buffer) -> None:
        ops.add(dense.LayerNormInPlace(x, self.weight, self.bias, self.eps))


class Linear(NamedTuple):
    """One or more matrices over the same input, whose products lie side by side."""

    weights: list[Weight]
    bias: Floats1D

    @classmethod
    def load(cls, weights: DenseWeights, names: list[str], rows: int, columns: int) -> Self:
        matrices = [weights.matrix(f"{name}.weight", rows, columns) for name in names]
        return cls(matrices, np.concatenate([zero_padded(weights.vector(f"{name}.bias", rows)) for name in names]))

    def record(self, ops: OpList, name: str, x: Buffer) -> Buffer:
        """`x` is activations."""
        out = ops.matmul(name, self.weights, x)
        ops.add(dense.AddBias(self.bias, out))
        return out

    def record_plain(self, ops: OpList, name: str, x: Buffer) -> Buffer:
        """`x` is plain rows, such as the residual."""
        columns = self.weights[0].columns
        activations = ops.activations("input", columns)
        ops.add(dense.Copy(x, columns, activations))
        ops.add(dense.Quantize(activations, columns))
        return self.record(ops, name, activations)


def _linear(layer: Layer, names: list[str], rows: int, columns: int) -> Linear:
    return Linear.load(layer.parts.weights, [f"model.layers.{layer.number}.{name}" for name in names], rows, columns)


def _layer_norm(layer: Layer, name: str) -> LayerNorm:
    return LayerNorm.load(layer.parts.weights, f"model.layers.{layer.number}.{name}", layer.dim, layer.eps)


class LearntPositions(NamedTuple):
    """Completes the embeddings: it adds each token's type and position, and then the norm."""

    token_types: Weight
    positions: Weight
    norm: LayerNorm

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        rows = residual._replace(name="embedded")
        for op in (encoder.EmbedTokenTypes(self.token_types, rows), encoder.EmbedPositions(self.positions, rows)):
            ops.add(op)
            ops.add(dense.AddScaled(rows, scale, total))
        self.norm.record(ops, total)


class BidirectionalAttention:
    def __init__(self, layer: Layer, heads: Heads, kv: KVRegion) -> None:
        """No later pass reads its keys and values, so all layers may share `kv`."""
        self._qkv = _linear(layer, [f"self_attn.{x}_proj" for x in "qkv"], layer.dim, layer.dim)
        self._output = _linear(layer, ["self_attn.o_proj"], layer.dim, layer.dim)
        self._norm = _layer_norm(layer, "attention.output.LayerNorm")
        self._heads = heads
        self._kv = kv

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        heads = self._heads
        with ops.stage("attention"):
            qkv = self._qkv.record_plain(ops, "qkv", residual)
            attended = ops.activations("attended", heads.queries * heads.dim)
            ops.add(encoder.AttendBidirectional(qkv, heads, self._kv, heads.dim**-0.5, attended))
            ops.add(dense.AddScaled(self._output.record(ops, "projected", attended), scale, total))
            self._norm.record(ops, total)


class GeluMlp:
    def __init__(self, layer: Layer, hidden_dim: int) -> None:
        self._up = _linear(layer, ["mlp.up_proj"], hidden_dim, layer.dim)
        self._down = _linear(layer, ["mlp.down_proj"], layer.dim, hidden_dim)
        self._norm = _layer_norm(layer, "output.LayerNorm")
        self._hidden_dim = hidden_dim

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        up = self._up.record_plain(ops, "up", residual)
        hidden = ops.activations("hidden", self._hidden_dim)
        ops.add(encoder.Gelu(up, self._hidden_dim, hidden))
        ops.add(dense.AddScaled(self._down.record(ops, "projected", hidden), scale, total))
        self._norm.record(ops, total)


class FinalStates(NamedTuple):
    """Takes the place of a decoder's last norm. Every token of an encoder's pass is an output.

    With a pooler and a classifier, each token gets a score, though only a sequence's first means anything. Those
    products cost less than a tenth of one layer.
    """

    pooler_and_classifier: tuple[Linear, Linear] | None = None

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "scores") -> Buffer:
        assert ops.outputs == ops.tokens
        if not self.pooler_and_classifier:
            return x
        pooler, classifier = self.pooler_and_classifier
        pooled = pooler.record_plain(ops, "pooled", x)
        ops.add(dense.SoftCap(pooled, 1.0))  # tanh
        return classifier.record_plain(ops, into, pooled)
