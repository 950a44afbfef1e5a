"""Gemma 4's vision tower. Its layers are like the text model's, and a token is the mean of its patches."""

import numpy as np
from numpy.typing import NDArray

from colibri_client.layers.attention import query_key_norms
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.norm import unweighted_norm
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.sandwich import Sandwich
from colibri_client.layers.vision import Floats, HalvedPatchAttention, PatchEmbedding, heads_of, patches_of
from colibri_kernels.common.layout import Floats2D
from colibri_kernels.ops import GELU_TANH, Buffer, OpList
from colibrid.common.errors import ColibriError
from colibrid.ipc.protocol import TowerConfig


def _sublayers(config: TowerConfig, parts: Parts, number: int) -> list[Sublayer]:
    layer = Layer(parts, number, config.dim, config.eps)
    heads = heads_of(config)
    rope = Rope(heads.dim // 2, config.rope_theta)
    norms = query_key_norms(layer, heads.dim, heads.dim) | {"v": unweighted_norm(heads.dim, config.eps)}
    attention = HalvedPatchAttention(layer, heads, rope, scale=1.0, norms=norms, sees_images_whole=True)
    mlp = Mlp(layer, config.hidden_dim, norm="pre_feedforward_layernorm", activation=GELU_TANH)
    return [
        Sandwich([attention], layer.norm("post_attention_layernorm")),
        Sandwich([mlp], layer.norm("post_feedforward_layernorm")),
    ]


class GemmaTower:
    def __init__(self, config: TowerConfig, parts: Parts) -> None:
        weights, dim = parts.weights, config.dim
        self._embedding = PatchEmbedding([weights.matrix("patches.projection.weight", dim, 3 * config.patch**2)], dim)
        longest = weights.shape_of("positions.weight")[-2:][0]
        self._by_column, self._by_row = weights.tensor("positions.weight", 2, longest, dim)
        self._sublayers = [each for number in range(config.layers) for each in _sublayers(config, parts, number)]
        is_standardised = "merger.mean.weight" in weights
        self._mean = weights.vector("merger.mean.weight", dim) if is_standardised else np.float32(0)
        self._scale = weights.vector("merger.scale.weight", dim) if is_standardised else np.float32(1)
        self._projection = weights.matrix("merger.projection.weight", config.output_dim, dim)
        self._config = config

    def inputs(self, ops: OpList, pixels: NDArray[np.uint8]) -> dict[Buffer, Floats2D]:
        rows, columns = (length // self._config.patch for length in pixels.shape[:2])
        if max(rows, columns) > len(self._by_row):
            raise ColibriError(f"an image may be {len(self._by_row)} patches long, and this is {max(rows, columns)}")
        positions = self._by_column[None, :columns] + self._by_row[:rows, None]
        return {
            self._embedding.pixels(ops): patches_of(pixels, self._config).reshape(ops.tokens, -1),
            self._embedding.residual(ops): positions.reshape(ops.tokens, -1),
        }

    def record(self, ops: OpList) -> Buffer:
        residual = self._embedding.record(ops)
        for sublayer in self._sublayers:
            sublayer.record(ops, residual, 1.0, residual)
        return residual

    def merge(self, states: Floats) -> Floats2D:
        _, patches, dim = states.shape
        total = states.cumsum(axis=1)[:, -1]  # Unlike `sum`, this adds in the same order on every CPU.
        merged: Floats2D = (total * np.float32(dim**0.5 / patches) - self._mean) * self._scale
        return merged

    def record_projection(self, ops: OpList, merged: Buffer) -> Buffer:
        normed = unweighted_norm(self._config.dim, self._config.eps).record(ops, merged)
        return ops.matmul("embeddings", [self._projection], normed)
