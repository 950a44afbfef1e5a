"""The indexer of sparse attention (DSA): it chooses the positions that a token attends to, for all heads."""

from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import KV_BLOCK, Floats2D, padded
from colibri_kernels.ops import attention
from colibri_kernels.ops.attention import Heads, Selection
from colibrid.common.errors import ColibriError

_NORM_EPS = 1e-6


class Indexer:
    """Only the order of its scores matters, so their constant factors are left out."""

    def __init__(self, layer: Layer, heads: Heads, query_rank: int, rope: Rope, count: int) -> None:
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
        self._count = count
        self._kv = layer.parts.kv.reserve(KV_BLOCK * padded(heads.dim))

    def selection(self, batch: Batch) -> Selection:
        """The selected positions. They are valid until the next indexer chooses."""
        return batch.shared((Selection, self._count), lambda: Selection(batch.size, self._count))

    def write_kv(self, batch: Batch, x: Floats2D) -> None:
        keys = batch.project("index keys", [self._key], x)
        ops.layer_norm(batch.program, keys, self._gain, self._bias, _NORM_EPS)
        attention.rotate(batch.program, keys, 0, 1, 0, self._rope.record(batch), is_interleaved=True)
        attention.append_index(batch.program, keys, self._heads.dim, batch.kv_location(self._kv))

    def choose(self, batch: Batch, x: Floats2D, query_latents: Floats2D) -> None:
        queries = batch.project("index queries", [self._query], query_latents)
        heads = self._heads
        attention.rotate(batch.program, queries, 0, heads.queries, heads.dim, self._rope.record(batch), True)
        weights = batch.project("index weights", [self._weights], x)
        self.selection(batch).choose(batch.program, queries, weights, heads, batch.kv_location(self._kv))
