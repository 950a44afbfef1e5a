"""The pre-norm transformer that every family shares."""

from typing import NamedTuple

from colibri_client.layers.mtp import Mtp
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Sublayer
from colibri_client.runtime.batch import Batch, Outputs
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D, padded, zeros
from colibri_kernels.ops import Matrix


class Decoder(NamedTuple):
    embedding: Matrix
    sublayers: list[Sublayer]
    norm: RmsNorm
    head: Matrix
    context: int
    mtp: Mtp | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    exact_tokens: int | None = None  # past this length, a model without its indexer attends inexactly

    @property
    def vocabulary(self) -> int:
        return self.head.rows

    def record(self, batch: Batch) -> Outputs:
        """Record a forward pass. The caller divides the logits by `logit_divisor`."""
        dim = self.embedding.columns
        residual = batch.buffer("residual", padded(dim))
        ops.embed(batch.program, self.embedding, batch.token_ids, self.embedding_scale, residual)
        for sublayer in self.sublayers:
            sublayer.record(batch, residual, self.residual_scale, residual)
        logits: Floats2D = zeros((len(batch.output_rows), padded(self.vocabulary)))
        if len(logits):
            ops.linear(batch.program, [self.head], self.norm.record(batch, residual, batch.output_rows), logits)
            if self.logit_cap:
                ops.soft_cap(batch.program, logits, self.logit_cap)
        return Outputs(logits, self.norm.record(batch, residual)[:, :dim] if self.mtp else None)
