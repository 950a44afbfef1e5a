"""A mixture of gated experts."""

from colibri_client.experts.misses import Prediction
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.parts import Layer
from colibri_client.layers.routers import Router
from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D, padded
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import SILU, Activation
from colibri_kernels.ops.mixture import Mixture, Routing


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
    ) -> None:
        self._norm = layer.norm(norm)
        self._router = router
        self._shared = shared
        self._number = layer.number
        self._experts = layer.parts.experts
        self._predictors = layer.parts.predictors
        self._layer = self._experts.layer(layer.number, router.matrix.rows, layer.dim, hidden_dim)
        self._kind = (router.matrix.rows, router.top_k, layer.dim, hidden_dim, activation)
        self._predictors[layer.number] = self._predict

    def record(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        mixture = batch.shared((Mixture, self._kind), lambda: Mixture(batch.size, *self._kind))
        x = self._norm.record(batch, residual)
        routed = self._router.norm.record(batch, residual, into="routed") if self._router.norm else x
        self._route(batch, batch.program, routed, mixture.routing)
        # Shared experts go first, so that the residual from which the next layer is predicted includes their output.
        if self._shared:
            self._shared.record_normed(batch, x, scale, total)
        following = min((number for number in self._predictors if number > self._number), default=None)
        prediction = None if following is None else self._predictors[following](batch, residual)
        self._experts.record(batch.program, self._layer, mixture, x, prediction)
        mixture.combine(batch.program, scale, total)

    def _route(self, batch: Batch, program: Program, x: Floats2D, routing: Routing) -> None:
        logits = batch.buffer("router logits", padded(self._router.matrix.rows))
        ops.linear(program, [self._router.matrix], x, logits)
        self._router.choose(program, logits, routing)

    def _predict(self, batch: Batch, residual: Floats2D) -> Prediction:
        """Run this layer's router on an earlier residual. One layer changes it little, so the top k mostly agree."""
        program = Program()
        x = batch.activations("prediction input", self._router.matrix.columns)
        top_k = self._router.top_k
        routing = batch.shared((Routing, top_k), lambda: Routing(batch.size, top_k))
        ops.rms_norm(program, residual, batch.rows, *(self._router.norm or self._norm), x)
        self._route(batch, program, x, routing)
        return Prediction(program, routing.experts, self._layer.numbers)
