"""Kimi Delta Attention (KDA): a gated DeltaNet in which each channel of a head has its own decay."""

import numpy as np

from colibri_client.layers.delta_net import decay_rates, l2_norms, taps_by_vector
from colibri_client.layers.parts import Layer
from colibri_kernels.common.layout import MAX_KEY_DIM, Floats2D, padded, zero_padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense, recurrent
from colibri_kernels.ops.recurrent import DeltaHeads
from colibrid.common.errors import ColibriError


def _taps(layer: Layer, width: int, count: int) -> Floats2D:
    """A release has a convolution for each of queries, keys and values. transformers may save them as one."""
    if layer.has("self_attn.conv1d"):
        return layer.tensor("self_attn.conv1d.weight", 3 * width, 1, count).reshape(-1, count)
    return np.concatenate([layer.tensor(f"self_attn.{x}_conv1d.weight", width, 1, count) for x in "qkv"]).reshape(
        -1, count
    )


class KimiDeltaAttention:
    def __init__(self, layer: Layer, heads: int, dim: int, taps: int, decay_bound: float | None) -> None:
        """`decay_bound` is the lowest logarithm of a decay. Without one, decays are a DeltaNet's."""
        if dim > MAX_KEY_DIM:
            raise ColibriError(f"config.json has linear attention with heads of {dim}; the limit is {MAX_KEY_DIM}")
        width = heads * dim
        rows = {"q": width, "k": width, "v": width, "b": heads, "f_a": dim, "g_a": dim}
        starts = np.cumsum([0, *map(padded, rows.values())])
        self._columns = {name: start + np.arange(rows[name]) for name, start in zip(rows, starts, strict=False)}
        self._inputs = [layer.matrix(f"self_attn.{name}_proj", count) for name, count in rows.items()]
        self._decay, self._output_gate = (layer.matrix(f"self_attn.{x}_b_proj", width, dim) for x in "fg")
        self._heads = DeltaHeads(heads, heads, dim, dim)
        self._norm = layer.input_norm("input_layernorm")
        self._taps = taps_by_vector(_taps(layer, width, taps))
        self._rates = zero_padded(decay_rates(layer, "self_attn", heads).repeat(dim))
        self._biases = zero_padded(layer.vector("self_attn.dt_bias", width))
        self._bound = decay_bound or 0.0
        self._query_norm, self._key_norm = l2_norms(dim)
        self._output_norm = layer.norm("self_attn.o_norm", dim)
        self._output = layer.matrix("self_attn.o_proj", layer.dim, width)
        self._convolution_state = layer.parts.kv.reserve_recurrent((taps - 1) * padded(3 * width))
        self._state = layer.parts.kv.reserve_recurrent(self._heads.state_values)

    def _from_low_rank(self, ops: OpList, projected: Buffer, name: str, up: Weight) -> Buffer:
        low_rank = ops.activations("low rank", up.columns)
        ops.add(dense.Gather(projected, self._columns[name], low_rank))
        ops.add(dense.Quantize(low_rank, up.columns))
        return ops.matmul(f"gates from {name}", [up], low_rank)

    def _betas(self, ops: OpList, projected: Buffer) -> Buffer:
        """As a DeltaNet's gates, whose decays for whole heads are not read."""
        unused = np.zeros(padded(self._heads.values), np.float32)
        gates = ops.gather("delta gates", projected, np.resize(self._columns["b"], 2 * len(unused)))
        ops.add(recurrent.DeltaGates(gates, unused, unused))
        return gates

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        heads = self._heads
        width = heads.key_width
        with ops.stage("attention"):
            inputs = projected = ops.matmul("projected inputs", self._inputs, self._norm.record(ops, residual))
            if width != padded(width):
                inputs = ops.gather(
                    "convolution's inputs", projected, np.concatenate([self._columns[x] for x in "qkv"])
                )
            output_gates = self._from_low_rank(ops, projected, "g_a", self._output_gate)
            decays = self._from_low_rank(ops, projected, "f_a", self._decay)
            ops.add(recurrent.ChannelDecays(decays, self._rates, self._biases, self._bound))
            betas = self._betas(ops, projected)
            qkv = ops.buffer("convolved", padded(3 * width))
            mixed = ops.activations("mixed", width)
            ops.add(recurrent.Convolve(inputs, self._taps, self._convolution_state, qkv))
            self._query_norm.record_in_place(ops, qkv, 0, heads.keys)
            self._key_norm.record_in_place(ops, qkv, width, heads.keys)
            ops.add(recurrent.DeltaRule(qkv, betas, heads, np.arange(heads.keys), self._state, mixed, decays))
            self._output_norm.record_in_place(ops, mixed, 0, heads.values)
            ops.add(dense.ApplyGate(mixed, output_gates, np.arange(width), is_silu=False))
            ops.add(dense.MatmulAdd(self._output, mixed, scale, total))
