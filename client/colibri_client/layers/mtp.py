"""A multi-token prediction head: one more layer, which predicts the token after next.

At position t it takes the model's final hidden state there and the token at t + 1. It has KV state of its own.
"""

import numpy as np

from colibri_client.layers.norm import InputNorm
from colibri_client.layers.parts import Layer, Outputs, Sublayer, WritesKV
from colibri_client.layers.streams import HyperConnection
from colibri_kernels.common.layout import padded
from colibri_kernels.ops import Buffer, OpList, Weight, dense


def has_mtp(layer: Layer) -> bool:
    return layer.has("eh_proj") or layer.has("e_proj")


class Mtp:
    """With several residual streams, its hidden states are those streams, and each is joined with the token apart."""

    def __init__(
        self, layer: Layer, sublayers: list[Sublayer], state_norm: InputNorm, norm: InputNorm, streams: int = 1
    ) -> None:
        attention = sublayers[0].sublayer if isinstance(sublayers[0], HyperConnection) else sublayers[0]
        assert isinstance(attention, WritesKV)
        self._token_norm = layer.norm("enorm")
        self._state_norm = state_norm
        if layer.has("eh_proj"):
            self._join = [layer.matrix("eh_proj", layer.dim, 2 * layer.dim)]
        else:
            self._join = [layer.matrix(name, layer.dim) for name in ("e_proj", "h_proj")]
        self._attention = attention
        self._sublayers = sublayers
        self._norm = norm
        self._dim = layer.dim
        self.streams = streams

    def input(self, tokens: int) -> Buffer:
        """The buffer where the caller puts the model's hidden states."""
        return Buffer("given states", tokens, padded(self.streams * self._dim))

    def _joined(self, ops: OpList, token: Buffer, state: Buffer) -> Buffer:
        """The projection of a normed embedding and one normed stream."""
        dim = self._dim
        x = ops.activations("joined", self._join[-1].columns)
        if len(self._join) == 1:
            ops.add(dense.Copy(token, dim, x))
        ops.add(dense.Copy(state, dim, x, first=self._join[-1].columns - dim))
        ops.add(dense.Quantize(x, self._join[-1].columns))
        projected = ops.matmul("joined stream", self._join[-1:], x)
        if len(self._join) == 2:
            ops.add(dense.MatmulAdd(self._join[0], token, 1.0, projected))
        return projected

    def record(self, ops: OpList, embedding: Weight, head: Weight) -> Outputs:
        """Record a pass. With no outputs it only fills its KV cache, which needs no expert."""
        dim = self._dim
        embedded = ops.buffer("embedded", padded(dim))
        residual = ops.buffer("residual", padded(self.streams * dim))
        ops.add(dense.Embed(embedding, 1.0, embedded))
        token = self._token_norm.record(ops, embedded, into="normed token")
        states = self._state_norm.record(ops, self.input(ops.tokens))
        for first in range(0, self.streams * dim, dim):
            stream = ops.gather("stream", states, first + np.arange(dim)) if first else states
            ops.add(dense.Copy(self._joined(ops, token, stream), dim, residual, first))
        logits = Buffer("logits", ops.outputs, padded(head.rows))
        if not ops.outputs:
            self._attention.write_kv(ops, residual)
            return Outputs(logits, None)
        for sublayer in self._sublayers:
            sublayer.record(ops, residual, 1.0, residual)
        normed = self._norm.record(ops, residual, only_outputs=True)
        ops.add(dense.Matmul([head], normed, logits))
        return Outputs(logits, normed if self.streams == 1 else residual)
