"""A multi-token prediction head: one more layer, which predicts the token after next.

At position t it takes the model's final hidden state there and the token at t + 1. It has KV state of its own.
"""

from colibri_client.layers.attention import Attention
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.parts import Layer, Outputs, Sublayer
from colibri_kernels.common.layout import padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense


class Mtp:
    def __init__(self, layer: Layer, attention: Sublayer, mixture: Sublayer) -> None:
        assert isinstance(attention, Attention | LatentAttention)
        self._token_norm = layer.norm("enorm")
        self._state_norm = layer.norm("hnorm")
        self._join = layer.matrix("eh_proj", layer.dim, 2 * layer.dim)
        self._attention = attention
        self._mixture = mixture
        self._norm = layer.norm("shared_head.norm")

    def input(self, tokens: int) -> Buffer:
        """The buffer where the caller puts the model's hidden states."""
        return Buffer("given states", tokens, padded(self._join.rows))

    def record(self, ops: OpList, embedding: Weight, head: Weight) -> Outputs:
        """Record a pass. With no outputs it only fills its KV cache, which needs no expert."""
        dim = self._join.rows
        embedded = ops.buffer("embedded", padded(dim))
        joined = ops.activations("joined", 2 * dim)
        ops.add(dense.Embed(embedding, 1.0, embedded))
        ops.add(dense.Copy(self._token_norm.record(ops, embedded), dim, joined))
        ops.add(dense.Copy(self._state_norm.record(ops, self.input(ops.tokens)), dim, joined, first=dim))
        ops.add(dense.Quantize(joined, 2 * dim))
        residual = ops.matmul("residual", [self._join], joined)
        logits = Buffer("logits", ops.outputs, padded(head.rows))
        if not ops.outputs:
            self._attention.write_kv(ops, residual)
            return Outputs(logits, None)
        for sublayer in (self._attention, self._mixture):
            sublayer.record(ops, residual, 1.0, residual)
        states = self._norm.record(ops, residual, only_outputs=True)
        ops.add(dense.Matmul([head], states, logits))
        return Outputs(logits, states)
