"""The vision tower of Qwen3.5, 3.6 and Flash-Next. An image is a video of two equal frames."""

import math

import numpy as np
from numpy.typing import NDArray

from colibri_client.layers.encoder import LayerNorm, Linear
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.vision import (
    Floats,
    InputLayerNorm,
    PatchAttention,
    PatchEmbedding,
    PlainMlp,
    heads_of,
    patches_of,
)
from colibri_kernels.common.layout import Floats2D, zero_padded
from colibri_kernels.ops import Buffer, OpList, dense, encoder
from colibrid.ipc.protocol import TowerConfig

_SECOND_FRAME = "patches.second_frame.weight"  # A GGUF has a matrix for each frame, and a checkpoint one for both.


def _sublayers(config: TowerConfig, parts: Parts, number: int) -> list[Sublayer]:
    norms = {
        name: InputLayerNorm(LayerNorm.load(parts.weights, f"model.layers.{number}.{name}", config.dim, config.eps))
        for name in ("input_layernorm", "post_attention_layernorm")
    }
    layer = Layer(parts, number, config.dim, config.eps, replaced_norms=norms)
    heads = heads_of(config)
    rope = Rope(heads.dim // 2, config.rope_theta)
    attention = PatchAttention(layer, heads, rope, has_bias=True, has_output_bias=True, sees_images_whole=True)
    return [attention, PlainMlp(layer, config.hidden_dim)]


def _stretched(table: Floats, count: int) -> Floats:
    """Interpolate the first axis linearly to this length, so that both ends stay."""
    places = np.arange(count, dtype=np.float32) * np.float32(len(table) - 1) / np.float32(max(1, count - 1))
    before = places.astype(np.int64)
    after = np.minimum(before + 1, len(table) - 1)
    share = (places - np.floor(places))[:, None, None]
    stretched: Floats = table[before] * (1 - share) + table[after] * share
    return stretched


class QwenTower:
    def __init__(self, config: TowerConfig, parts: Parts) -> None:
        weights, dim = parts.weights, config.dim
        frames = ["patches.projection.weight", *([_SECOND_FRAME] if _SECOND_FRAME in weights else [])]
        self._copies = 2 // len(frames)
        columns = 3 * self._copies * config.patch**2
        self._embedding = PatchEmbedding([weights.matrix(name, dim, columns) for name in frames], dim)
        self._bias = zero_padded(weights.vector("patches.projection.bias", dim))
        side = math.isqrt(weights.shape_of("positions.weight")[0])
        self._positions = weights.tensor("positions.weight", side * side, dim).reshape(side, side, dim)
        self._sublayers = [each for number in range(config.layers) for each in _sublayers(config, parts, number)]
        self._norm = LayerNorm.load(weights, "merger.norm", dim, config.eps)
        self._merged_dim = merged = config.merge**2 * dim
        self._up = Linear.load(weights, ["merger.up_proj"], merged, merged)
        self._down = Linear.load(weights, ["merger.down_proj"], config.output_dim, merged)
        self._config = config

    def inputs(self, ops: OpList, pixels: NDArray[np.uint8]) -> dict[Buffer, Floats2D]:
        rows, columns = (length // self._config.patch for length in pixels.shape[:2])
        positions = _stretched(_stretched(self._positions, rows).swapaxes(0, 1), columns).swapaxes(0, 1)
        return {
            self._embedding.pixels(ops): patches_of(pixels, self._config)
            .repeat(self._copies, 1)
            .reshape(ops.tokens, -1),
            self._embedding.residual(ops): positions.reshape(ops.tokens, -1),
        }

    def record(self, ops: OpList) -> Buffer:
        residual = self._embedding.record(ops)
        ops.add(dense.AddBias(self._bias, residual))
        for sublayer in self._sublayers:
            sublayer.record(ops, residual, 1.0, residual)
        self._norm.record(ops, residual)
        return residual

    def merge(self, states: Floats) -> Floats2D:
        return states.reshape(len(states), -1)

    def record_projection(self, ops: OpList, merged: Buffer) -> Buffer:
        hidden = ops.activations("hidden", self._merged_dim)
        ops.add(encoder.Gelu(self._up.record_plain(ops, "up", merged), self._merged_dim, hidden))
        return self._down.record(ops, "embeddings", hidden)
