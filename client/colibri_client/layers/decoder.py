"""The pre-norm transformer that every family shares."""

from typing import NamedTuple

from colibri_client.layers.mtp import Mtp
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Outputs, Sublayer
from colibri_kernels.common.layout import padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense


class Decoder(NamedTuple):
    embedding: Weight
    sublayers: list[Sublayer]
    norm: RmsNorm
    head: Weight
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

    def record(self, ops: OpList) -> Outputs:
        """Record a forward pass. The caller divides the logits by `logit_divisor`."""
        residual = ops.buffer("residual", padded(self.embedding.columns))
        ops.add(dense.Embed(self.embedding, self.embedding_scale, residual))
        for sublayer in self.sublayers:
            sublayer.record(ops, residual, self.residual_scale, residual)
        logits = Buffer("logits", ops.outputs, padded(self.vocabulary))
        if ops.outputs:
            ops.add(dense.Matmul([self.head], self.norm.record(ops, residual, only_outputs=True), logits))
            if self.logit_cap:
                ops.add(dense.SoftCap(logits, self.logit_cap))
        return Outputs(logits, self.norm.record(ops, residual) if self.mtp else None)
