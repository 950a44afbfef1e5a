"""A gated feed-forward network that every token takes: a dense layer's, or a mixture's shared experts."""

from colibri_client.layers.parts import Layer
from colibri_kernels.ops import SILU, Activation, Buffer, OpList, dense


class Mlp:
    def __init__(
        self,
        layer: Layer,
        hidden_dim: int,
        name: str = "mlp",
        norm: str = "post_attention_layernorm",
        activation: Activation = SILU,
    ) -> None:
        self._norm = layer.norm(norm)
        self._activation = activation
        self._gate_and_up = [layer.matrix(f"{name}.{x}_proj", hidden_dim) for x in ("gate", "up")]
        self._down = layer.matrix(f"{name}.down_proj", layer.dim, hidden_dim)

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        self.record_normed(ops, self._norm.record(ops, residual), scale, total)

    def record_normed(self, ops: OpList, x: Buffer, scale: float, total: Buffer) -> None:
        gate_and_up = ops.matmul("gate and up", self._gate_and_up, x)
        hidden = ops.activations("hidden", self._down.columns)
        ops.add(dense.Gate(gate_and_up, self._down.columns, self._activation, hidden))
        ops.add(dense.MatmulAdd(self._down, hidden, scale, total))
