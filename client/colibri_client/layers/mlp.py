"""A gated feed-forward network that every token takes: a dense layer's, or a mixture's shared experts."""

from colibri_client.layers.parts import Layer
from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D
from colibri_kernels.ops import SILU, Activation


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

    def record(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        self.record_normed(batch, self._norm.record(batch, residual), scale, total)

    def record_normed(self, batch: Batch, x: Floats2D, scale: float, total: Floats2D) -> None:
        gate_and_up = batch.project("gate and up", self._gate_and_up, x)
        hidden = batch.activations("hidden", self._down.columns)
        ops.gate(batch.program, gate_and_up, self._down.columns, self._activation, hidden)
        ops.add_scaled(batch.program, batch.project("projected", [self._down], hidden), scale, total)
