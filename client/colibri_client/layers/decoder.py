"""The pre-norm transformer that every family shares."""

from typing import NamedTuple, Protocol

from colibri_client.batch import Batch
from colibri_client.layers.norm import RmsNorm
from colibri_kernels import ops
from colibri_kernels.layout import Floats2D, padded, zeros
from colibri_kernels.ops import Matrix


class Block(Protocol):
    def record(self, batch: Batch, x: Floats2D, scale: float, residual: Floats2D) -> None:
        """residual += scale * block(x)"""


class Decoder(NamedTuple):
    embedding: Matrix
    blocks: list[tuple[RmsNorm, Block]]
    norm: RmsNorm
    head: Matrix
    context: int
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @property
    def vocabulary(self) -> int:
        return self.head.rows

    def record(self, batch: Batch) -> Floats2D:
        """Returns where the logits will be, padded and before `logit_divisor`."""
        residual = batch.buffer("residual", padded(self.embedding.columns))
        ops.embed(batch.program, self.embedding, batch.token_ids, self.embedding_scale, residual)
        for norm, block in self.blocks:
            block.record(batch, norm.record(batch, residual, batch.rows), self.residual_scale, residual)
        logits: Floats2D = zeros((len(batch.output_rows), padded(self.vocabulary)))
        if len(logits):
            ops.linear(batch.program, [self.head], self.norm.record(batch, residual, batch.output_rows), logits)
        return logits
