"""The indexer of sparse attention (DSA): it chooses the positions that a token attends to, for all heads."""

from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import KV_BLOCK, padded
from colibri_kernels.ops import Buffer, OpList, attention, dense
from colibri_kernels.ops.attention import Heads, Selection
from colibrid.common.errors import ColibriError

_NORM_EPS = 1e-6


class Indexer:
    """Only the order of its scores matters, so their constant factors are left out."""

    def __init__(
        self, layer: Layer, heads: Heads, query_rank: int, rope: Rope, count: int, is_interleaved: bool
    ) -> None:
        if heads.dim < rope.dim:
            raise ColibriError("config.json has an index_head_dim below its qk_rope_head_dim")
        self.layer = layer.number
        self._query = layer.matrix("self_attn.indexer.wq_b", heads.queries * heads.dim, query_rank)
        self._key = layer.matrix("self_attn.indexer.wk", heads.dim)
        self._weights = layer.matrix("self_attn.indexer.weights_proj", heads.queries)
        self._gain = layer.vector("self_attn.indexer.k_norm.weight", heads.dim)
        self._bias = layer.vector("self_attn.indexer.k_norm.bias", heads.dim)
        self._heads = heads
        self._rope = rope
        self._is_interleaved = is_interleaved
        self.selection = Selection(count)  # valid until the next indexer chooses
        self._kv = layer.parts.kv.reserve(KV_BLOCK * padded(heads.dim))

    def write_kv(self, ops: OpList, x: Buffer) -> None:
        keys = ops.matmul("index keys", [self._key], x)
        ops.add(dense.LayerNormInPlace(keys, self._gain, self._bias, _NORM_EPS))
        ops.add(attention.Rotate(keys, 0, 1, 0, self._rope.record(ops), self._is_interleaved))
        ops.add(attention.AppendIndexKeys(keys, self._heads.dim, self._kv))

    def choose(self, ops: OpList, x: Buffer, query_latents: Buffer) -> None:
        queries = ops.matmul("index queries", [self._query], query_latents)
        heads = self._heads
        ops.add(attention.Rotate(queries, 0, heads.queries, heads.dim, self._rope.record(ops), self._is_interleaved))
        weights = ops.matmul("index weights", [self._weights], x)
        ops.add(attention.SelectPositions(queries, weights, heads, self._kv, self.selection))
