"""Qwen's sparse attention (QSA): a token attends to the groups of neighbouring positions that an indexer chooses."""

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.parts import KVLayout, Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import KV_BLOCK, padded
from colibri_kernels.ops import Buffer, OpList, attention, dense, sparse
from colibri_kernels.ops.attention import Heads, Selection
from colibrid.common.errors import ColibriError


class GroupIndexer:
    """Its cache has each position's raw key, until a group's last position gets the key of the whole group instead."""

    def __init__(self, layer: Layer, heads: Heads, rope: Rope, budget: int, group: int) -> None:
        if heads.dim < rope.dim or KV_BLOCK % group or budget % group:
            raise ColibriError(
                f"config.json needs an indexer_head_dim of at least {rope.dim}, and an indexer_compress_ratio that "
                f"divides both its indexer_budget and {KV_BLOCK}"
            )
        width = heads.queries * heads.dim
        if layer.has("self_attn.indexer.index_qk_proj"):
            self._matrices = [layer.matrix("self_attn.indexer.index_qk_proj", width + heads.dim)]
            self._key_column = width
        else:  # a GGUF has the two apart
            self._matrices = [layer.matrix("self_attn.indexer.q_proj", width)]
            self._matrices.append(layer.matrix("self_attn.indexer.k_proj", heads.dim))
            self._key_column = padded(width)
        self._query_norm = layer.norm("self_attn.indexer.q_layernorm", heads.dim)
        self._key_norm = layer.norm("self_attn.indexer.k_layernorm", heads.dim)
        self._heads = heads
        self._rope = rope
        self._selection = Selection(budget + group - 1, group)
        self._kv = layer.parts.kv.reserve(KV_BLOCK * padded(heads.dim))

    def _projected(self, ops: OpList) -> Buffer:
        return ops.buffer("index queries and key", sum(padded(matrix.rows) for matrix in self._matrices))

    def write_kv(self, ops: OpList, x: Buffer) -> None:
        dim, group = self._heads.dim, self._selection.group
        keys = ops.buffer("keys of groups", padded(dim))
        ops.add(dense.Matmul(self._matrices, x, self._projected(ops)))
        ops.add(sparse.AppendRows(self._projected(ops), self._key_column, 1, dim, self._kv))
        ops.add(sparse.AverageRows(dim, self._kv, group, keys))
        self._key_norm.record_in_place(ops, keys)
        at_first_position = self._rope.record(ops, shift=1 - group)
        ops.add(attention.Rotate(keys, 0, 1, 0, at_first_position, is_interleaved=False))
        ops.add(sparse.AppendRows(keys, 0, 1, dim, self._kv, group))

    def choose(self, ops: OpList) -> Selection:
        """After `write_kv`. Only the order of the scores matters, so their constant factor is left out."""
        queries, heads = self._projected(ops), self._heads
        self._query_norm.record_in_place(ops, queries, 0, heads.queries)
        ops.add(attention.Rotate(queries, 0, heads.queries, heads.dim, self._rope.record(ops), is_interleaved=False))
        ops.add(sparse.SelectGroups(queries, heads, self._kv, self._selection))
        return self._selection


class SparseAttention(Attention):
    def __init__(self, layer: Layer, heads: Heads, rope: Rope, indexer: GroupIndexer) -> None:
        super().__init__(layer, heads, rope, norms=query_key_norms(layer, heads.dim, heads.dim), is_gated=True)
        self._indexer = indexer

    def _reserve_kv(self, layout: KVLayout, window: int | None) -> None:
        values = self._heads.kv * KV_BLOCK * padded(self._heads.dim)
        self._keys = layout.reserve(values)
        self._values = layout.reserve(values)

    def _append(self, ops: OpList, x: Buffer, qkv: Buffer) -> None:
        heads, kv_heads, dim = self._heads
        keys = padded(heads * dim)
        for first, count in ((0, heads), (keys, kv_heads)):
            ops.add(attention.Rotate(qkv, first, count, dim, self._rope.record(ops), is_interleaved=False))
        ops.add(sparse.AppendRows(qkv, keys, kv_heads, dim, self._keys))
        ops.add(sparse.AppendRows(qkv, keys + padded(kv_heads * dim), kv_heads, dim, self._values))
        self._indexer.write_kv(ops, x)

    def _attend(self, ops: OpList, qkv: Buffer, out: Buffer) -> None:
        selection = self._indexer.choose(ops)
        ops.add(sparse.AttendRows(qkv, self._heads, self._keys, self._values, selection, self._scale, out))
