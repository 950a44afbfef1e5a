"""A multi-token prediction head: one more layer, which predicts the token after next.

At position t it takes the model's final hidden state there and the token at t + 1. It has KV state of its own.
"""

from colibri_client.layers.attention import Attention
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.parts import Layer, Sublayer
from colibri_client.runtime.batch import Batch, Outputs
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D, padded, zeros
from colibri_kernels.ops import Matrix


class Mtp:
    def __init__(self, layer: Layer, attention: Sublayer, mixture: Sublayer) -> None:
        assert isinstance(attention, Attention | LatentAttention)
        self._token_norm = layer.norm("enorm")
        self._state_norm = layer.norm("hnorm")
        self._join = layer.matrix("eh_proj", layer.dim, 2 * layer.dim)
        self._attention = attention
        self._mixture = mixture
        self._norm = layer.norm("shared_head.norm")

    def inputs(self, batch: Batch) -> Floats2D:
        """The buffer where the caller puts the model's hidden states."""
        return batch.buffer("given states", padded(self._join.rows))

    def record(self, batch: Batch, embedding: Matrix, head: Matrix) -> Outputs:
        """Record a pass. With no outputs it only fills its KV cache, which needs no expert."""
        program, dim = batch.program, self._join.rows
        embedded = batch.buffer("embedded", padded(dim))
        joined = batch.activations("joined", 2 * dim)
        ops.embed(program, embedding, batch.token_ids, 1.0, embedded)
        ops.copy(program, self._token_norm.record(batch, embedded), dim, joined)
        ops.copy(program, self._state_norm.record(batch, self.inputs(batch)), dim, joined, first=dim)
        ops.quantize(program, joined, 2 * dim)
        residual = batch.project("residual", [self._join], joined)
        logits: Floats2D = zeros((len(batch.output_rows), padded(head.rows)))
        if not len(logits):
            self._attention.write_kv(batch, residual)
            return Outputs(logits, None)
        for sublayer in (self._attention, self._mixture):
            sublayer.record(batch, residual, 1.0, residual)
        states = self._norm.record(batch, residual, batch.output_rows)
        ops.linear(program, [head], states, logits)
        return Outputs(logits, states[:, :dim])
