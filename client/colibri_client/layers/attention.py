"""Grouped-query attention with rotary positions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import KVLayout, Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import MAX_HEAD_DIM, Floats1D, Ints1D, kv_head_values, padded, zero_padded
from colibri_kernels.ops import Buffer, OpList, attention, dense
from colibri_kernels.ops.attention import NO_WINDOW, Heads
from colibrid.common.errors import ColibriError


def query_key_norms(layer: Layer, query_width: int, key_width: int) -> dict[str, RmsNorm]:
    """Load a layer's QK norms. Each is as wide as one head, or as all heads together."""
    return {"q": layer.norm("self_attn.q_norm", query_width), "k": layer.norm("self_attn.k_norm", key_width)}


class _GatedColumns(NamedTuple):
    qkv: Ints1D  # in the order that they would have with no gates
    gates: Ints1D


def _gated_columns(heads: Heads) -> _GatedColumns:
    by_head = np.arange(2 * heads.queries * heads.dim).reshape(heads.queries, 2, heads.dim)
    queries = np.resize(by_head[:, 0], padded(heads.queries * heads.dim))  # nothing reads the padding
    keys_and_values = padded(by_head.size) + np.arange(2 * padded(heads.kv * heads.dim))
    return _GatedColumns(np.concatenate([queries, keys_and_values]), by_head[:, 1].ravel())


class Attention:
    def __init__(
        self,
        layer: Layer,
        heads: Heads,
        rope: Rope,
        *,
        scale: float | None = None,
        norms: Mapping[str, RmsNorm] | None = None,  # of "q", "k" or "v", before RoPE
        window: int | None = None,
        has_bias: bool = False,
        has_output_bias: bool = False,
        sinks: Floats1D | None = None,
        values_from: str = "v",
        is_interleaved: bool = False,  # RoPE pairs neighbours
        is_gated: bool = False,  # each head's query is followed by the gates of its output
        sees_images_whole: bool = False,  # an image's token sees the later ones too, if its tower says so
    ) -> None:
        if heads.queries % heads.kv or rope.dim % 2 or not 0 < rope.dim <= heads.dim <= MAX_HEAD_DIM:
            raise ColibriError(
                f"config.json calls for {heads.queries} heads of {heads.dim} values over {heads.kv} KV heads. Heads "
                f"must divide evenly among KV heads, and have an even size of at most {MAX_HEAD_DIM}"
            )
        widths = {"q": heads.queries * heads.dim, "k": heads.kv * heads.dim, "v": heads.kv * heads.dim}
        starts = {"q": 0, "k": padded(widths["q"]), "v": padded(widths["q"]) + padded(widths["k"])}
        self._norm = layer.input_norm("input_layernorm")
        rows = widths | {"q": 2 * widths["q"]} if is_gated else widths
        self._qkv = [layer.matrix(f"self_attn.{x}_proj", rows[x]) for x in ("q", "k", values_from)]
        self._gated = _gated_columns(heads) if is_gated else None
        self._output = layer.matrix("self_attn.o_proj", layer.dim, widths["q"])
        self._heads = heads
        self._rope = rope
        self._scale = scale or heads.dim**-0.5
        self._window = window or NO_WINDOW
        self._norms = [(norm, starts[x], widths[x] // len(norm.weight)) for x, norm in (norms or {}).items()]
        self._bias = np.zeros(starts["v"] + padded(widths["v"]), np.float32) if has_bias else None
        if self._bias is not None:
            for x, width in widths.items():
                self._bias[starts[x] :][:width] = layer.vector(f"self_attn.{x}_proj.bias", width)
        self._output_bias = zero_padded(layer.vector("self_attn.o_proj.bias", layer.dim)) if has_output_bias else None
        self._sinks = sinks
        self._is_interleaved = is_interleaved
        self._sees_images_whole = sees_images_whole
        self._reserve_kv(layer.parts.kv, window)

    def _reserve_kv(self, layout: KVLayout, window: int | None) -> None:
        self._kv = layout.reserve(self._heads.kv * kv_head_values(self._heads.dim), window)

    def _append(self, ops: OpList, x: Buffer, qkv: Buffer) -> None:
        """`x` is the layer's normed input."""
        ops.add(attention.AppendKV(qkv, self._rope.record(ops), self._is_interleaved, self._heads, self._kv))

    def _attend(self, ops: OpList, qkv: Buffer, out: Buffer) -> None:
        op = attention.Attend(qkv, self._heads, self._kv, self._window, self._scale, out, self._sinks)
        ops.add(op._replace(sees_ahead=self._sees_images_whole and ops.has_images))

    def write_kv(self, ops: OpList, residual: Buffer) -> tuple[Buffer, Buffer]:
        """Store keys and values in the cache. Return the projection's output, and the queries, keys and values."""
        x = self._norm.record(ops, residual)
        projected = ops.matmul("qkv", self._qkv, x)
        qkv = ops.gather("qkv without gates", projected, self._gated.qkv) if self._gated else projected
        if self._bias is not None:
            ops.add(dense.AddBias(self._bias, qkv))
        for norm, first, slices in self._norms:
            norm.record_in_place(ops, qkv, first, slices)
        self._append(ops, x, qkv)
        return projected, qkv

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        with ops.stage("attention"):
            projected, qkv = self.write_kv(ops, residual)
            attended = ops.activations("attended", self._output.columns)
            self._attend(ops, qkv, attended)
            if self._gated:
                ops.add(dense.ApplyGate(attended, projected, self._gated.gates, is_silu=False))
            ops.add(dense.MatmulAdd(self._output, attended, scale, total))
            if self._output_bias is not None:
                ops.add(dense.AddBias(self._output_bias * np.float32(scale), total))
