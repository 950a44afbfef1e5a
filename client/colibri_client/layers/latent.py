"""Multi-head latent attention (MLA): the cache holds one short latent for each position, and no keys or values."""

from colibri_client.layers.indexer import Indexer
from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import KV_BLOCK, MAX_HEAD_DIM, latent_values
from colibri_kernels.ops import Buffer, OpList, Weight, attention, dense
from colibri_kernels.ops.attention import LatentHeads, Selection
from colibrid.common.errors import ColibriError


class LatentAttention:
    def __init__(
        self,
        layer: Layer,
        heads: LatentHeads,
        query_rank: int | None,
        rope: Rope | None,
        *,
        is_interleaved: bool,
        gain: float,
        indexer: Indexer | Selection | None = None,  # this layer's own, or the selection of one below
    ) -> None:
        if heads.rank > MAX_HEAD_DIM or heads.rotary % 2:
            raise ColibriError(
                f"config.json needs a kv_lora_rank of at most {MAX_HEAD_DIM}, and an even qk_rope_head_dim"
            )
        query_width = heads.queries * (heads.nope + heads.rotary)
        self._norm = layer.input_norm("input_layernorm")
        self._query = layer.matrix(f"self_attn.{'q_b' if query_rank else 'q'}_proj", query_width, query_rank)
        self._query_down = (
            (layer.matrix("self_attn.q_a_proj", query_rank), layer.norm("self_attn.q_a_layernorm", query_rank))
            if query_rank
            else None
        )
        self._down = layer.matrix("self_attn.kv_a_proj_with_mqa", heads.rank + heads.rotary)
        self._latent_norm = layer.norm("self_attn.kv_a_layernorm", heads.rank)
        if layer.has("self_attn.k_b_proj"):  # a GGUF has the key rows apart, and transposed
            self._keys: Weight | None = layer.matrix("self_attn.k_b_proj", heads.queries * heads.rank, heads.nope)
            self._up = layer.matrix("self_attn.v_b_proj", heads.queries * heads.value, heads.rank)
        else:
            self._keys = None
            self._up = layer.matrix("self_attn.kv_b_proj", heads.queries * (heads.nope + heads.value), heads.rank)
        self._output = layer.matrix("self_attn.o_proj", layer.dim, heads.queries * heads.value)
        self._heads = heads
        self._rope = rope
        self._is_interleaved = is_interleaved
        self._scale = gain * (heads.nope + heads.rotary) ** -0.5
        self._own_indexer = indexer if isinstance(indexer, Indexer) else None
        self._selection = indexer.selection if isinstance(indexer, Indexer) else indexer
        self._kv = layer.parts.kv.reserve(KV_BLOCK * latent_values(heads.rank, heads.rotary))

    def write_kv(self, ops: OpList, residual: Buffer) -> Buffer:
        """Store the latents, and the indexer's keys, in the cache. Return the normed input."""
        x = self._norm.record(ops, residual)
        latents = ops.matmul("latents", [self._down], x)
        self._latent_norm.record_in_place(ops, latents)
        if self._rope:
            ops.add(attention.Rotate(latents, self._heads.rank, 1, 0, self._rope.record(ops), self._is_interleaved))
        ops.add(attention.AppendLatent(latents, self._heads, self._kv))
        if self._own_indexer:
            self._own_indexer.write_kv(ops, x)
        return x

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        with ops.stage("attention"):
            self._attend(ops, residual, scale, total)

    def _attend(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        heads = self._heads
        x = query_input = self.write_kv(ops, residual)
        if self._query_down:
            down, norm = self._query_down
            query_input = norm.record(ops, ops.matmul("query latents", [down], x), into="query latents")
        if self._own_indexer:
            self._own_indexer.choose(ops, x, query_input)
        queries = ops.matmul("queries", [self._query], query_input)
        absorbed = ops.buffer(f"absorbed {heads}", latent_values(heads.rank, heads.rotary), heads.queries)
        latents = ops.activations("attended latents", heads.rank, heads.queries)
        attended = ops.activations("attended", self._output.columns)
        if self._rope:
            layout = (heads.nope, heads.queries, heads.nope + heads.rotary)
            ops.add(attention.Rotate(queries, *layout, self._rope.record(ops), self._is_interleaved))
        ops.add(attention.AbsorbKeys(self._keys or self._up, self._keys is not None, queries, heads, absorbed))
        ops.add(attention.AttendLatent(absorbed, heads, self._kv, self._selection, self._scale, latents))
        ops.add(attention.ExpandValues(self._up, latents, heads, attended))
        ops.add(dense.MatmulAdd(self._output, attended, scale, total))
