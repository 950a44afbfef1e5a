"""The blocks of a vision tower. Its tokens are an image's patches, row by row, and they all see each other."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_client.layers.attention import Attention
from colibri_client.layers.encoder import LayerNorm, Linear
from colibri_client.layers.parts import KVLayout, Layer
from colibri_kernels.common.layout import Floats2D, kv_head_values, padded
from colibri_kernels.ops import GELU_TANH, Buffer, OpList, Weight, attention, dense
from colibri_kernels.ops.attention import COLUMN, ROW, Heads, KVRegion
from colibrid.common.errors import ColibriError
from colibrid.ipc.protocol import TowerConfig

Floats = NDArray[np.float32]


class Tower(Protocol):
    """One pass computes the patches. Neighbours are then merged into tokens, which a second pass projects."""

    def inputs(self, ops: OpList, pixels: NDArray[np.uint8]) -> dict[Buffer, Floats2D]: ...

    def record(self, ops: OpList) -> Buffer: ...

    def merge(self, states: Floats) -> Floats2D:
        """`states` is [token, its patch, column]."""

    def record_projection(self, ops: OpList, merged: Buffer) -> Buffer: ...


def heads_of(config: TowerConfig) -> Heads:
    heads = Heads(config.heads, config.kv_heads or config.heads, config.head_dim or config.dim // config.heads)
    if heads.dim % 4:
        raise ColibriError(f"its heads have {heads.dim} values, and RoPE over two axes needs a multiple of 4")
    return heads


def patches_of(pixels: NDArray[np.uint8], config: TowerConfig) -> Floats:
    """Normalised, as [patch, channel, row, column], or with the channel last."""
    height, width, channels = pixels.shape
    side = config.patch
    values = (np.arange(256) * (1 / 255)).astype(np.float32)[pixels]
    values -= np.array(config.mean, np.float32)
    values /= np.array(config.deviation, np.float32)
    patches = values.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)
    patches = patches.reshape(-1, side, side, channels)
    return patches.transpose(0, 3, 1, 2) if config.has_channels_first else patches


class PatchEmbedding(NamedTuple):
    """The caller gives each patch's position embedding, in the residual itself. This adds its pixels' projection."""

    matrices: list[Weight]  # over the same pixels
    dim: int

    def residual(self, ops: OpList) -> Buffer:
        return ops.buffer("residual", padded(self.dim))

    def pixels(self, ops: OpList) -> Buffer:
        return ops.activations("pixels", self.matrices[0].columns)

    def record(self, ops: OpList) -> Buffer:
        ops.add(dense.Quantize(self.pixels(ops), self.matrices[0].columns))
        for matrix in self.matrices:
            ops.add(dense.MatmulAdd(matrix, self.pixels(ops), 1.0, self.residual(ops)))
        return self.residual(ops)


class PatchAttention(Attention):
    """RoPE turns the first half of the pairs by a patch's row, and the second by its column."""

    def _reserve_kv(self, layout: KVLayout, window: int | None) -> None:
        """No later pass reads the keys and values, so all layers take turns in the same memory."""
        if not layout.block_bytes:
            layout.reserve(self._heads.kv * kv_head_values(self._heads.dim))
        self._kv = KVRegion(layout.encoding, 0)

    def _table(self, ops: OpList, *axes: int) -> Buffer:
        table = ops.buffer(f"table for the axes {axes}", len(axes) * self._rope.dim)
        if ops.is_first_use(table):
            frequencies = self._rope.frequencies()
            by_pair = np.repeat(axes, len(frequencies))
            ops.add(attention.FillRopeTable(np.tile(frequencies, len(axes)), 1.0, table, axes=by_pair))
        return table

    def _append(self, ops: OpList, x: Buffer, qkv: Buffer) -> None:
        ops.add(attention.AppendKV(qkv, self._table(ops, ROW, COLUMN), False, self._heads, self._kv))


class HalvedPatchAttention(PatchAttention):
    """Each half of a head has a RoPE of its own: the first by a patch's column, and the second by its row."""

    def _append(self, ops: OpList, x: Buffer, qkv: Buffer) -> None:
        heads, kv_heads, dim = self._heads
        for first, count in ((0, heads), (padded(heads * dim), kv_heads)):
            for half, axis in ((0, COLUMN), (dim // 2, ROW)):
                ops.add(attention.Rotate(qkv, first + half, count, dim, self._table(ops, axis), is_interleaved=False))
        ops.add(attention.AppendKV(qkv, None, False, self._heads, self._kv))


class InputLayerNorm(NamedTuple):
    """A layer norm before a sublayer."""

    norm: LayerNorm

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        dim = len(self.norm.weight)
        normed = ops.activations(into, dim)
        ops.add(dense.Copy(x, dim, normed))
        self.norm.record(ops, normed)
        ops.add(dense.Quantize(normed, dim))
        return normed


class PlainMlp:
    """With biases, and no gate."""

    def __init__(self, layer: Layer, hidden_dim: int) -> None:
        weights = layer.parts.weights
        self._norm = layer.input_norm("post_attention_layernorm")
        self._up = Linear.load(weights, [layer.name_of("mlp.up_proj")], hidden_dim, layer.dim)
        self._down = Linear.load(weights, [layer.name_of("mlp.down_proj")], layer.dim, hidden_dim)
        self._hidden_dim = hidden_dim

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        up = self._up.record(ops, "up", self._norm.record(ops, residual))
        hidden = ops.activations("hidden", self._hidden_dim)
        ops.add(dense.Activate(up, self._hidden_dim, GELU_TANH, hidden))
        ops.add(dense.AddScaled(self._down.record(ops, "projected", hidden), scale, total))
