"""A mixture of SwiGLU experts."""

from colibri_client.batch import Batch
from colibri_client.layers.parts import Parts
from colibri_kernels import ops
from colibri_kernels.layout import Floats2D, padded
from colibri_kernels.mixture import Mixture
from colibri_kernels.ops import Matrix
from colibrid.errors import ColibriError


class SparseMoe:
    def __init__(self, parts: Parts, layer: int, router: Matrix, top_k: int, hidden_dim: int) -> None:
        if top_k > router.rows:
            raise ColibriError(f"config.json routes each token to {top_k} experts, of only {router.rows}")
        self._router, self._experts = router, parts.experts
        self._layer = parts.experts.layer(layer, router.rows, router.columns, hidden_dim)
        self._sizes = (router.rows, top_k, router.columns, hidden_dim)

    def record(self, batch: Batch, x: Floats2D, scale: float, residual: Floats2D) -> None:
        mixture = batch.shared((Mixture, self._sizes), lambda: Mixture(batch.size, *self._sizes))
        logits = batch.buffer("router logits", padded(self._router.rows))
        ops.linear(batch.program, [self._router], x, logits)
        mixture.route(batch.program, logits)
        self._experts.record(batch.program, self._layer, mixture, x)
        mixture.combine(batch.program, scale, residual)
