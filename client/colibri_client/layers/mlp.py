"""A gated feed-forward network that every token takes: a dense layer's, or a mixture's shared experts."""

import numpy as np

from colibri_client.layers.parts import Layer
from colibri_kernels.ops import SILU, Activation, Buffer, OpList, Weight, dense


class Mlp:
    def __init__(
        self,
        layer: Layer,
        hidden_dim: int,
        name: str = "mlp",
        norm: str = "post_attention_layernorm",
        activation: Activation = SILU,
        output_gate: Weight | None = None,  # one row, whose product's sigmoid scales the output
    ) -> None:
        self._norm = layer.input_norm(norm)
        self._activation = activation
        self._gate_and_up = [layer.matrix(f"{name}.{x}_proj", hidden_dim) for x in ("gate", "up")]
        self._down = layer.matrix(f"{name}.down_proj", layer.dim, hidden_dim)
        self._output_gate = output_gate
        self._gate_columns = np.zeros(hidden_dim, np.int64)

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        self.record_normed(ops, self._norm.record(ops, residual), scale, total)

    def record_normed(self, ops: OpList, x: Buffer, scale: float, total: Buffer) -> None:
        gate_and_up = ops.matmul("gate and up", self._gate_and_up, x)
        hidden = ops.activations("hidden", self._down.columns)
        ops.add(dense.Gate(gate_and_up, self._down.columns, self._activation, hidden))
        if self._output_gate:  # The down matrix is linear, so its input may be scaled in place of its output.
            gate = ops.matmul("output gate", [self._output_gate], x)
            ops.add(dense.ApplyGate(hidden, gate, self._gate_columns, is_silu=False))
        ops.add(dense.MatmulAdd(self._down, hidden, scale, total))
