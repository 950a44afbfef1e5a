"""Inkling's attention. It has no RoPE: each query computes a bias for each distance, and a sink."""

from typing import NamedTuple

import numpy as np

from colibri_client.layers.norm import unweighted_norm
from colibri_client.layers.parts import Layer
from colibri_client.layers.short_convolution import ShortConvolution
from colibri_kernels.common.layout import LANES, MAX_HEAD_DIM, Floats2D, kv_head_values, padded
from colibri_kernels.ops import Buffer, OpList, attention, dense
from colibri_kernels.ops.attention import NO_WINDOW, Heads
from colibrid.common.errors import ColibriError


class RelativeSizes(NamedTuple):
    heads: Heads
    window: int | None  # Without one, its convolutions are dynamic, and far queries are scaled up.
    extent: int  # the distances that have a bias
    relative_dim: int
    taps: int
    query_limit: float  # of the L2 norm of a query or key
    relative_limit: float
    log_floor: int
    log_alpha: float


def _relative_table(layer: Layer, sizes: RelativeSizes) -> Floats2D:
    """As `Attend` takes it. A GGUF has it transposed."""
    name = "attn.rel_logits_proj"
    if layer.has_tensor(f"{name}.transposed"):
        table = layer.tensor(f"{name}.transposed", sizes.extent, sizes.relative_dim).T
    else:
        table = layer.tensor(f"{name}.proj", sizes.relative_dim, sizes.extent)
    return np.ascontiguousarray(np.pad(table[:, ::-1], [(0, 0), (LANES, LANES)]))


class RelativeAttention:
    def __init__(self, layer: Layer, sizes: RelativeSizes, passes: int) -> None:
        """Each of its layer's `passes` has its own state."""
        heads, kv_heads, dim = sizes.heads
        if heads % kv_heads or dim > MAX_HEAD_DIM:
            raise ColibriError(
                f"config.json calls for {heads} heads of {dim} values over {kv_heads} KV heads. Heads must divide "
                f"evenly among KV heads, and have a size of at most {MAX_HEAD_DIM}"
            )
        rows = {
            "wq_du": heads * dim,
            "gate_attn": heads * dim,
            "wr_du": heads * sizes.relative_dim,
            "attn_sink_proj": heads,
        }
        starts = np.cumsum([0, *map(padded, rows.values())])
        self._columns = {name: start + np.arange(rows[name]) for name, start in zip(rows, starts, strict=False)}
        self._from_query = [layer.matrix(f"attn.{name}", count) for name, count in rows.items()]
        self._key, self._value = (layer.matrix(f"attn.w{x}_dv", kv_heads * dim) for x in "kv")
        self._key_convolution, self._value_convolution = (
            ShortConvolution(
                layer, f"attn.{x}_sconv", kv_heads * dim, sizes.taps, passes, 0 if sizes.window else kv_heads
            )
            for x in "kv"
        )
        self._query_gains = layer.tensor("attn.q_l2_clip.scale", heads, dim)
        self._key_gains = np.full((kv_heads, dim), self._key_convolution.gain, np.float32)
        self._relative_gains = layer.tensor("attn.rel_l2_clip.scale", heads, sizes.relative_dim)
        self._value_norm = unweighted_norm(dim, layer.eps)
        self._table = _relative_table(layer, sizes)
        self._output = layer.matrix("attn.wo_ud", layer.dim, heads * dim)
        self._sizes = sizes
        self._kv = [layer.parts.kv.reserve(kv_heads * kv_head_values(dim), sizes.window) for _ in range(passes)]

    def _log_scales(self, ops: OpList) -> Buffer | None:
        if self._sizes.window:
            return None
        scales = ops.buffer("log scales", LANES)
        if ops.is_first_use(scales):
            ops.add(attention.FillLogScales(self._sizes.log_floor, self._sizes.log_alpha, scales))
        return scales

    def _add_keys_and_values(self, ops: OpList, for_keys: Buffer, for_values: Buffer, visit: int, qkv: Buffer) -> None:
        heads, kv_heads, dim = self._sizes.heads
        first_key = padded(heads * dim)
        first_value = first_key + padded(kv_heads * dim)
        projected = ops.matmul("keys", [self._key, *self._key_convolution.matrices], for_keys)
        keys = self._key_convolution.record(ops, projected, visit)
        ops.add(attention.ClipHeads(keys, self._key_gains, self._sizes.query_limit, None))
        ops.add(dense.Copy(keys, kv_heads * dim, qkv, first_key))
        projected = ops.matmul("values", [self._value, *self._value_convolution.matrices], for_values)
        values = self._value_convolution.record(ops, projected, visit)
        ops.add(dense.Copy(values, kv_heads * dim, qkv, first_value, self._value_convolution.gain))
        self._value_norm.record_in_place(ops, qkv, first_value, kv_heads)

    def record(self, ops: OpList, inputs: list[Buffer], visit: int) -> Buffer:
        """`inputs` are the activations for queries, keys and values. Return the output."""
        sizes = self._sizes
        heads, kv_heads, dim = sizes.heads
        for_queries, for_keys, for_values = inputs
        scales = self._log_scales(ops)
        qkv = ops.buffer(f"qkv of {sizes.heads}", padded(heads * dim) + 2 * padded(kv_heads * dim))
        attended = ops.activations("attended", heads * dim)
        with ops.stage("attention"):
            projected = ops.matmul("projected inputs", self._from_query, for_queries)
            sinks = ops.gather("sinks", projected, self._columns["attn_sink_proj"])
            states = ops.gather("relative states", projected, self._columns["wr_du"])
            ops.add(attention.ClipHeads(states, self._relative_gains, sizes.relative_limit, scales))
            ops.add(dense.Copy(projected, heads * dim, qkv))
            ops.add(attention.ClipHeads(qkv, self._query_gains, sizes.query_limit, scales))
            self._add_keys_and_values(ops, for_keys, for_values, visit, qkv)
            ops.add(attention.AppendKV(qkv, None, False, sizes.heads, self._kv[visit]))
            seen = (sizes.heads, self._kv[visit], sizes.window or NO_WINDOW)
            ops.add(attention.Attend(qkv, *seen, dim**-0.5, attended, sinks, states, self._table))
            ops.add(dense.ApplyGate(attended, projected, self._columns["gate_attn"], is_silu=False))
            return ops.matmul("sublayer's output", [self._output], attended)
