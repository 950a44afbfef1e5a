"""A mixture of gated experts."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from colibri_client.layers.mlp import Mlp
from colibri_client.layers.parts import Layer
from colibri_client.layers.routers import Router, is_hashed
from colibri_kernels.common.layout import Floats2D, zero_padded
from colibri_kernels.ops import SILU, Activation, Buffer, OpList
from colibri_kernels.ops.mixture import AddExpertBiases, ExpertShape, PrefetchHint, Routing, RunExperts


class ExpertBiases(NamedTuple):
    """A padded row for each expert."""

    gate_and_up: Floats2D
    down: Floats2D

    @classmethod
    def of(cls, gate: NDArray[np.float32], up: NDArray[np.float32], down: NDArray[np.float32]) -> Self:
        return cls(np.hstack([zero_padded(gate), zero_padded(up)]), zero_padded(down))


class SparseMoe:
    def __init__(
        self,
        layer: Layer,
        router: Router,
        hidden_dim: int,
        *,
        shared: Mlp | None = None,
        norm: str = "post_attention_layernorm",
        activation: Activation = SILU,
        biases: ExpertBiases | None = None,
    ) -> None:
        self._norm = layer.input_norm(norm)
        self._router = router
        self._shared = shared
        self._number = layer.number
        self._all_layers = layer.parts.moe_layers
        self._all_layers[layer.number] = self
        self._biases = biases
        is_interleaved = layer.parts.experts.load_layer(layer.number, router.matrix.rows, layer.dim, hidden_dim)
        self._shape = ExpertShape(router.matrix.rows, layer.dim, hidden_dim, activation, is_interleaved)

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        following = min((number for number in self._all_layers if number > self._number), default=None)
        self.record_before(ops, residual, scale, total, following)

    def record_before(self, ops: OpList, residual: Buffer, scale: float, total: Buffer, following: int | None) -> None:
        """`following` is the layer whose experts run next."""
        x = self._norm.record(ops, residual)
        router_input = self._router.norm.record(ops, residual, into="router input") if self._router.norm else x
        routing = self._route(ops, router_input, "routing")
        # Shared experts go first, so that the residual from which the next layer is predicted includes their output.
        if self._shared:
            self._shared.record_normed(ops, x, scale, total)
        if self._biases:
            ops.add(AddExpertBiases(routing, self._biases.down, scale, total))
        hint = None if following is None else self._all_layers[following].predict(ops.tokens, residual)
        biases = self._biases.gate_and_up if self._biases else None
        ops.add(RunExperts(self._number, self._shape, routing, x, scale, total, hint, biases))

    def predict(self, tokens: int, residual: Buffer) -> PrefetchHint:
        """Run this layer's router on an earlier residual. One layer changes it little, so the top k mostly agree."""
        ops = OpList(tokens, outputs=0)
        x = (self._router.norm or self._norm).record(ops, residual, into="prediction input")
        return PrefetchHint(self._number, ops, self._route(ops, x, "prediction"), is_hashed(self._router))

    def _route(self, ops: OpList, x: Buffer, name: str) -> Routing:
        routing = Routing(name, self._router.top_k)
        self._router.choose(ops, ops.matmul("router logits", [self._router.matrix], x), routing)
        return routing
