"""Grouped-query attention with rotary positions."""

from typing import NamedTuple

import numpy as np

from colibri_client.batch import Batch
from colibri_client.layers.parts import Parts
from colibri_kernels import ops
from colibri_kernels.layout import MAX_HEAD_DIM, Floats2D, kv_head_values, padded, zeros
from colibri_kernels.ops import Heads, KVPlace
from colibrid.errors import ColibriError


class Rope(NamedTuple):
    dim: int
    theta: float

    def record(self, batch: Batch) -> Floats2D:
        def compute() -> Floats2D:
            # Rounded to float32 at the same places as in transformers: far positions magnify the last bit.
            exponents = np.arange(0, self.dim, 2, dtype=np.float32) / np.float32(self.dim)
            frequencies = np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))
            turns = zeros((batch.size, self.dim))
            ops.rotations(batch.program, batch.positions, frequencies, turns)
            return turns

        return batch.shared(self, compute)


class QueryKeyNorm(NamedTuple):
    """An RMS norm of queries and keys, before RoPE."""

    eps: float
    per_head: bool


class Attention:
    def __init__(
        self,
        parts: Parts,
        prefix: str,
        model_dim: int,
        heads: Heads,
        rope: Rope,
        scale: float | None = None,
        norm: QueryKeyNorm | None = None,
    ) -> None:
        if heads.queries % heads.kv or heads.dim % 2 or not 0 < heads.dim <= MAX_HEAD_DIM:
            raise ColibriError(
                f"config.json calls for {heads.queries} heads of {heads.dim} values over {heads.kv} KV heads. Heads "
                f"must divide evenly among KV heads, and have an even size of at most {MAX_HEAD_DIM}"
            )
        widths = {"q": heads.queries * heads.dim, "k": heads.kv * heads.dim, "v": heads.kv * heads.dim}
        self._qkv = [parts.weights.matrix(f"{prefix}.{x}_proj.weight", rows, model_dim) for x, rows in widths.items()]
        self._output = parts.weights.matrix(f"{prefix}.o_proj.weight", model_dim, widths["q"])
        self._heads, self._rope, self._scale = heads, rope, scale or heads.dim**-0.5
        self._norms = [
            (
                first,
                widths[x],
                parts.weights.vector(f"{prefix}.{x}_norm.weight", heads.dim if norm.per_head else widths[x]),
                norm.eps,
            )
            for x, first in (("q", 0), ("k", padded(widths["q"])))
            if norm
        ]
        self._kv_encoding, self._kv_offset = parts.kv.encoding, parts.kv.reserve(heads.kv * kv_head_values(heads.dim))

    def record(self, batch: Batch, x: Floats2D, scale: float, residual: Floats2D) -> None:
        program, turns = batch.program, self._rope.record(batch)
        qkv = batch.buffer("qkv", sum(padded(matrix.rows) for matrix in self._qkv))
        attended = batch.activations("attended", self._output.columns)
        projected = batch.buffer("projected", padded(self._output.rows))
        place = KVPlace(self._kv_encoding, batch.tables, batch.positions, self._kv_offset)
        ops.linear(program, self._qkv, x, qkv)
        for norm in self._norms:
            ops.norm_slices(program, qkv, *norm)
        ops.attention(program, qkv, turns, self._heads, place, self._scale, attended)
        ops.linear(program, [self._output], attended, projected)
        ops.add_scaled(program, projected, scale, residual)
