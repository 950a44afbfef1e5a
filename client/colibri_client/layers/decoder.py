"""The stack of sublayers that every family shares. An encoder is one that has no head, and is not causal."""

from collections.abc import Callable
from typing import NamedTuple

from colibri_client.layers.mtp import Mtp
from colibri_client.layers.norm import InputNorm
from colibri_client.layers.parts import Lookup, Outputs, Sublayer
from colibri_kernels.common.layout import padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense


class Decoder(NamedTuple):
    embedding: Weight
    sublayers: list[Sublayer]
    norm: InputNorm
    head: Weight | None  # without one, a pass returns what `norm` gives in place of logits
    context: int
    mtp: Mtp | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    exact_tokens: int | None = None  # past this length, a model without its indexer attends inexactly
    streams: int = 1  # of the residual, which all start as the embedding
    lookups: tuple[Lookup, ...] = ()
    is_causal: bool = True  # or else a pass must hold whole sequences, and all their tokens are outputs
    token_types: int = 1
    stage: range | None = None  # the layers that it has, if it is a pipeline stage
    beside_residual: Callable[[OpList], Buffer] | None = None  # a buffer that also goes from layer to layer

    @property
    def state_width(self) -> int:
        """Of the hidden states that an MTP head takes."""
        return (self.mtp.streams if self.mtp else 1) * self.embedding.columns

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    def residual(self, ops: OpList) -> Buffer:
        return ops.buffer("residual", padded(self.streams * self.embedding.columns))

    def record(self, ops: OpList) -> Outputs:
        """Record a forward pass. The caller divides the logits by `logit_divisor`."""
        self.record_embedding(ops)
        self.record_layers(ops)
        return self.record_head(ops)

    def record_embedding(self, ops: OpList) -> None:
        dim = self.embedding.columns
        residual = self.residual(ops)
        ops.add(dense.Embed(self.embedding, self.embedding_scale, residual))
        if ops.has_images:
            ops.add(dense.PlaceImages(residual, dim))
        for first in range(dim, self.streams * dim, dim):
            ops.add(dense.Copy(residual, dim, residual, first))

    def record_layers(self, ops: OpList) -> None:
        residual = self.residual(ops)
        for sublayer in self.sublayers:
            sublayer.record(ops, residual, self.residual_scale, residual)

    def record_head(self, ops: OpList) -> Outputs:
        residual = self.residual(ops)
        if self.head is None:
            return Outputs(self.norm.record(ops, residual, only_outputs=True), None)
        logits = Buffer("logits", ops.outputs, padded(self.vocabulary))
        if ops.outputs:
            ops.add(dense.Matmul([self.head], self.norm.record(ops, residual, only_outputs=True), logits))
            if self.logit_cap:
                ops.add(dense.SoftCap(logits, self.logit_cap))
        if not self.mtp:
            return Outputs(logits, None)
        return Outputs(logits, self.norm.record(ops, residual) if self.mtp.streams == 1 else residual)
