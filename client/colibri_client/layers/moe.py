"""A mixture of SwiGLU experts."""

from colibri_client.batch import Batch
from colibri_client.experts import LookAhead
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Parts
from colibri_kernels import ops
from colibri_kernels.layout import Floats2D, padded
from colibri_kernels.mixture import Choice, Mixture
from colibri_kernels.ops import Matrix
from colibri_kernels.program import Program
from colibrid.errors import ColibriError


class SparseMoe:
    def __init__(
        self, parts: Parts, layer: int, router: Matrix, top_k: int, hidden_dim: int, *, renormalise: bool = True
    ) -> None:
        """Without `renormalise`, the chosen experts keep their shares of a softmax over all."""
        if top_k > router.rows:
            raise ColibriError(f"config.json routes each token to {top_k} experts, of only {router.rows}")
        self.following: tuple[RmsNorm, SparseMoe] | None = None
        self._router, self._top_k, self._experts = router, top_k, parts.experts
        self._renormalise = renormalise
        self._layer = parts.experts.layer(layer, router.rows, router.columns, hidden_dim)
        self._sizes = (router.rows, top_k, router.columns, hidden_dim)

    def record(self, batch: Batch, x: Floats2D, scale: float, residual: Floats2D) -> None:
        mixture = batch.shared((Mixture, self._sizes), lambda: Mixture(batch.size, *self._sizes))
        self._route(batch, batch.program, x, mixture.choice)
        look_ahead = self.following[1]._guess(batch, self.following[0], residual) if self.following else None
        self._experts.record(batch.program, self._layer, mixture, x, look_ahead)
        mixture.combine(batch.program, scale, residual)

    def _route(self, batch: Batch, program: Program, x: Floats2D, choice: Choice) -> None:
        logits = batch.buffer("router logits", padded(self._router.rows))
        ops.linear(program, [self._router], x, logits)
        choice.top_k_softmax(program, logits, self._router.rows)
        if not self._renormalise:
            choice.share_with_all(program, logits, self._router.rows)

    def _guess(self, batch: Batch, norm: RmsNorm, residual: Floats2D) -> LookAhead:
        """Route the residual as it stands a layer earlier. One layer changes it little, so most choices hold."""
        program, x = Program(), batch.activations("guessed", self._router.columns)
        choice = batch.shared((Choice, self._top_k), lambda: Choice(batch.size, self._top_k))
        ops.rms_norm(program, residual, batch.rows, norm.weight, norm.eps, x)
        self._route(batch, program, x, choice)
        return LookAhead(program, choice.experts, self._layer)
