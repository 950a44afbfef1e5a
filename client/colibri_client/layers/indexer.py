"""The indexer of sparse attention (DSA): it chooses the positions that a token attends to, for all heads."""

from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import (
    KV_BLOCK,
    MAX_INDEX_VALUES,
    MAX_KEY_DIM,
    compressed_values,
    padded,
    zero_padded,
)
from colibri_kernels.ops import Buffer, OpList, attention, compressed, dense, sparse
from colibri_kernels.ops.attention import Heads, Selection
from colibrid.common.errors import ColibriError

_NORM_EPS = 1e-6


def require_compressed_heads(heads: Heads) -> None:
    """For an indexer whose keys stand for groups of positions."""
    if heads.dim > MAX_KEY_DIM or padded(heads.queries) * heads.dim > MAX_INDEX_VALUES:
        raise ColibriError(
            f"config.json needs an index_head_dim of at most {MAX_KEY_DIM}, and {MAX_INDEX_VALUES} values in all heads"
        )


class Indexer:
    """Only the order of its scores matters, so their constant factors are left out."""

    def __init__(
        self, layer: Layer, heads: Heads, query_rank: int, rope: Rope | None, count: int, is_interleaved: bool
    ) -> None:
        if rope and heads.dim < rope.dim:
            raise ColibriError("config.json has an index_head_dim below its qk_rope_head_dim")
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

    def _rotate(self, ops: OpList, x: Buffer, heads: int) -> None:
        if self._rope:
            ops.add(attention.Rotate(x, 0, heads, self._heads.dim, self._rope.record(ops), self._is_interleaved))

    def _keys(self, ops: OpList, x: Buffer) -> Buffer:
        keys = ops.matmul("index keys", [self._key], x)
        ops.add(dense.LayerNormInPlace(keys, self._gain, self._bias, _NORM_EPS))
        self._rotate(ops, keys, 1)
        return keys

    def _queries_and_weights(self, ops: OpList, x: Buffer, query_latents: Buffer) -> tuple[Buffer, Buffer]:
        queries = ops.matmul("index queries", [self._query], query_latents)
        self._rotate(ops, queries, self._heads.queries)
        return queries, ops.matmul("index weights", [self._weights], x)

    def write_kv(self, ops: OpList, x: Buffer) -> None:
        ops.add(attention.AppendIndexKeys(self._keys(ops, x), self._heads.dim, self._kv))

    def choose(self, ops: OpList, x: Buffer, query_latents: Buffer) -> None:
        scoring = self._queries_and_weights(ops, x, query_latents)
        ops.add(attention.SelectPositions(*scoring, self._heads, self._kv, self.selection))


def pooled_selection(count: int, pool: int) -> Selection:
    """Beside the chosen pools, a token attends to its own unfinished one."""
    return Selection(count + pool - 1, pool)


class PooledIndexer(Indexer):
    """GLM-5.3's. It chooses pools of neighbouring positions, by a weighted mean of their keys.

    The members of a pool lie in the KV cache, and not in recurrent state, since an MTP head has such an indexer too.
    """

    def __init__(self, layer: Layer, heads: Heads, query_rank: int, count: int, pool: int) -> None:
        require_compressed_heads(heads)
        if count % pool:
            raise ColibriError(f"config.json has an index_topk of {count}, which is not whole pools of {pool}")
        super().__init__(layer, heads, query_rank, None, count, is_interleaved=False)
        name = "self_attn.indexer.index_kpool_compress"
        self.selection = pooled_selection(count, pool)
        self._gate = layer.parts.weights.matrix(layer.name_of(f"{name}_gate"), heads.dim, layer.dim)
        self._gate_biases = zero_padded(layer.tensor(f"{name}_ape", pool, heads.dim))
        self._gates = layer.parts.kv.reserve(KV_BLOCK * padded(heads.dim))
        self._pools = layer.parts.kv.reserve(compressed_values(heads.dim, pool))

    def write_kv(self, ops: OpList, x: Buffer) -> None:
        dim = self._heads.dim
        pooled = ops.buffer("keys of pools", padded(dim))
        ops.add(sparse.AppendRows(self._keys(ops, x), 0, 1, dim, self._kv))
        ops.add(sparse.AppendRows(ops.matmul("pool gates", [self._gate], x), 0, 1, dim, self._gates))
        ops.add(compressed.PoolRows(self._kv, self._gates, self._gate_biases, pooled))
        ops.add(compressed.AppendCompressed(pooled, dim, self.selection.group, self._pools))

    def choose(self, ops: OpList, x: Buffer, query_latents: Buffer) -> None:
        scoring = self._queries_and_weights(ops, x, query_latents)
        ops.add(compressed.SelectCompressed(*scoring, self._heads, self._pools, self.selection))
