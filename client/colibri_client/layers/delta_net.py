"""A gated DeltaNet: linear attention, which keeps a matrix for each head in place of keys and values."""

from typing import NamedTuple

import numpy as np

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer
from colibri_kernels.common.layout import LANES, MAX_KEY_DIM, Floats1D, Floats2D, Ints1D, padded, zero_padded, zeros
from colibri_kernels.ops import Buffer, OpList, Weight, dense, recurrent
from colibri_kernels.ops.recurrent import DeltaHeads
from colibrid.common.errors import ColibriError

_L2_EPS = 1e-6


class _Projection(NamedTuple):
    """Matrices whose products lie side by side, and the columns that each kind of value gets there."""

    matrices: list[Weight]
    qkv: Ints1D
    z: Ints1D  # the output's gate
    beta: Ints1D
    decay: Ints1D


def _parts(layer: Layer, sizes: dict[str, int], joined: str, first: int) -> tuple[list[Weight], list[Ints1D]]:
    """Two projections, which a file may keep apart or as one matrix, and their columns from `first` on."""
    one, other = sizes.values()
    if layer.has(f"linear_attn.{joined}"):
        matrices = [layer.matrix(f"linear_attn.{joined}", one + other)]
        second = first + one
    else:
        matrices = [layer.matrix(f"linear_attn.{name}", rows) for name, rows in sizes.items()]
        second = first + padded(one)
    return matrices, [first + np.arange(one), second + np.arange(other)]


def _by_key_head(layer: Layer, name: str, heads: int, sizes: list[int], first: int) -> tuple[Weight, list[Ints1D]]:
    """A matrix that has rows of these sizes for each key head in turn, and each kind's columns from `first` on."""
    columns = first + np.arange(heads * sum(sizes)).reshape(heads, -1)
    kinds = np.split(columns, np.cumsum(sizes[:-1]), axis=1)
    return layer.matrix(f"linear_attn.{name}", columns.size), [each.ravel() for each in kinds]


def _projection(layer: Layer, heads: DeltaHeads) -> _Projection:
    """Qwen3-Next groups its rows by key head. Qwen3.5 doesn't, and some of its GGUFs join matrices in pairs."""
    group = heads.values // heads.keys
    if layer.has("linear_attn.in_proj_qkvz"):
        sizes = [heads.key_dim, heads.key_dim, group * heads.value_dim, group * heads.value_dim]
        matrix, (q, k, v, z) = _by_key_head(layer, "in_proj_qkvz", heads.keys, sizes, 0)
        matrices, qkv = [matrix], np.concatenate([q, k, v])
    else:
        widths = {"in_proj_qkv": 2 * heads.key_width + heads.value_width, "in_proj_z": heads.value_width}
        matrices, (qkv, z) = _parts(layer, widths, "in_proj_qkv_z", 0)
    first = sum(padded(each.rows) for each in matrices)
    if layer.has("linear_attn.in_proj_ba"):
        matrix, (beta, decay) = _by_key_head(layer, "in_proj_ba", heads.keys, [group, group], first)
        small = [matrix]
    else:
        small, (beta, decay) = _parts(
            layer, {"in_proj_b": heads.values, "in_proj_a": heads.values}, "in_proj_b_a", first
        )
    return _Projection([*matrices, *small], qkv, z, beta, decay)


def taps_by_vector(taps: Floats2D) -> Floats2D:
    """From a row of taps for each column, to the order that `Convolve` takes."""
    columns, count = taps.shape
    arranged = zeros((padded(columns) // LANES, count * LANES))
    whole = zero_padded(taps.T).T
    arranged[:] = whole.reshape(-1, LANES, count).swapaxes(1, 2).reshape(arranged.shape)
    return arranged


def decay_rates(layer: Layer, module: str, heads: int) -> Floats1D:
    """A checkpoint stores the logarithm of each rate's negative, and a GGUF the rate."""
    if layer.has_tensor(f"{module}.decay_rate"):
        return layer.vector(f"{module}.decay_rate", heads)
    return (-np.exp(layer.vector(f"{module}.A_log", heads).astype(np.float64))).astype(np.float32)


def l2_norms(dim: int) -> list[RmsNorm]:
    """Of a query and a key. An L2 norm is an RMS norm times 1 / sqrt(dim). Queries are scaled by that once more."""
    return [RmsNorm(np.full(dim, dim**power, np.float32), _L2_EPS / dim) for power in (-1.0, -0.5)]


class GatedDeltaNet:
    def __init__(self, layer: Layer, heads: DeltaHeads, taps: int, has_tiled_heads: bool, is_silu: bool = True) -> None:
        """Value heads share key heads in runs (0, 0, 1, 1), or if they are tiled in turns (0, 1, 0, 1).

        The output's gate is a SiLU, or else a sigmoid.
        """
        if heads.key_dim > MAX_KEY_DIM:
            raise ColibriError(f"config.json has a linear_key_head_dim of {heads.key_dim}; the limit is {MAX_KEY_DIM}")
        if heads.values % heads.keys:
            raise ColibriError(
                f"config.json calls for {heads.values} linear value heads, which don't divide evenly among its "
                f"{heads.keys} linear key heads"
            )
        channels = 2 * heads.key_width + heads.value_width
        self._heads = heads
        self._is_silu = is_silu
        self._norm = layer.input_norm("input_layernorm")
        self._projection = _projection(layer, heads)
        self._taps = taps_by_vector(layer.tensor("linear_attn.conv1d.weight", channels, 1, taps).reshape(-1, taps))
        self._rates = zero_padded(decay_rates(layer, "linear_attn", heads.values))
        self._biases = zero_padded(layer.vector("linear_attn.dt_bias", heads.values))
        self._gate_columns = np.zeros(2 * len(self._rates), np.int64)
        self._gate_columns[: heads.values] = self._projection.beta
        self._gate_columns[len(self._rates) :][: heads.values] = self._projection.decay
        numbers = np.arange(heads.values)
        self._key_heads = numbers % heads.keys if has_tiled_heads else numbers // (heads.values // heads.keys)
        self._query_norm, self._key_norm = l2_norms(heads.key_dim)
        self._output_norm = RmsNorm(layer.vector("linear_attn.norm.weight", heads.value_dim), layer.eps)
        self._output = layer.matrix("linear_attn.out_proj", layer.dim, heads.value_width)
        self._convolution_state = layer.parts.kv.reserve_recurrent((taps - 1) * padded(channels))
        self._state = layer.parts.kv.reserve_recurrent(heads.state_values)

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        heads = self._heads
        with ops.stage("attention"):
            projected = ops.matmul("projected inputs", self._projection.matrices, self._norm.record(ops, residual))
            inputs = ops.gather("convolution's inputs", projected, self._projection.qkv)
            gates = ops.gather("delta gates", projected, self._gate_columns)
            qkv = ops.buffer("convolved", inputs.width)
            mixed = ops.activations("mixed", heads.value_width)
            ops.add(recurrent.Convolve(inputs, self._taps, self._convolution_state, qkv))
            self._query_norm.record_in_place(ops, qkv, 0, heads.keys)
            self._key_norm.record_in_place(ops, qkv, heads.key_width, heads.keys)
            ops.add(recurrent.DeltaGates(gates, self._rates, self._biases))
            ops.add(recurrent.DeltaRule(qkv, gates, heads, self._key_heads, self._state, mixed))
            self._output_norm.record_in_place(ops, mixed, 0, heads.values)
            ops.add(dense.ApplyGate(mixed, projected, self._projection.z, self._is_silu))
            ops.add(dense.MatmulAdd(self._output, mixed, scale, total))
