"""Multi-head latent attention (MLA): the cache holds one short latent for each position, and no keys or values."""

from colibri_client.layers.indexer import Indexer
from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import ATTENTION, KV_BLOCK, MAX_HEAD_DIM, Floats2D, activation_width, latent_values
from colibri_kernels.ops import Matrix, attention
from colibri_kernels.ops.attention import LatentHeads
from colibrid.common.errors import ColibriError


class LatentAttention:
    def __init__(
        self,
        layer: Layer,
        heads: LatentHeads,
        query_rank: int | None,
        rope: Rope,
        *,
        is_interleaved: bool,
        gain: float,
        indexer: Indexer | None = None,  # this layer's own, or that of one below whose selection it shares
    ) -> None:
        if heads.rank > MAX_HEAD_DIM or heads.rotary % 2:
            raise ColibriError(
                f"config.json needs a kv_lora_rank of at most {MAX_HEAD_DIM}, and an even qk_rope_head_dim"
            )
        query_width = heads.queries * (heads.nope + heads.rotary)
        self._norm = layer.norm("input_layernorm")
        self._query = layer.matrix(f"self_attn.{'q_b' if query_rank else 'q'}_proj", query_width, query_rank)
        self._query_down = (
            (layer.matrix("self_attn.q_a_proj", query_rank), layer.norm("self_attn.q_a_layernorm", query_rank))
            if query_rank
            else None
        )
        self._down = layer.matrix("self_attn.kv_a_proj_with_mqa", heads.rank + heads.rotary)
        self._latent_norm = layer.norm("self_attn.kv_a_layernorm", heads.rank)
        if layer.has("self_attn.k_b_proj"):  # a GGUF has the key rows apart, and transposed
            self._keys: Matrix | None = layer.matrix("self_attn.k_b_proj", heads.queries * heads.rank, heads.nope)
            self._up = layer.matrix("self_attn.v_b_proj", heads.queries * heads.value, heads.rank)
        else:
            self._keys = None
            self._up = layer.matrix("self_attn.kv_b_proj", heads.queries * (heads.nope + heads.value), heads.rank)
        self._output = layer.matrix("self_attn.o_proj", layer.dim, heads.queries * heads.value)
        self._heads = heads
        self._rope = rope
        self._is_interleaved = is_interleaved
        self._scale = gain * (heads.nope + heads.rotary) ** -0.5
        self._indexer = indexer
        self._own_indexer = indexer if indexer and indexer.layer == layer.number else None
        self._kv = layer.parts.kv.reserve(KV_BLOCK * latent_values(heads.rank, heads.rotary))

    def write_kv(self, batch: Batch, residual: Floats2D) -> Floats2D:
        """Store the latents, and the indexer's keys, in the cache. Return the normed input."""
        x = self._norm.record(batch, residual)
        latents = batch.project("latents", [self._down], x)
        self._latent_norm.record_in_place(batch, latents)
        attention.rotate(batch.program, latents, self._heads.rank, 1, 0, self._rope.record(batch), self._is_interleaved)
        attention.append_latent(batch.program, latents, self._heads, batch.kv_location(self._kv))
        if self._own_indexer:
            self._own_indexer.write_kv(batch, x)
        return x

    def record(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        with batch.program.timed_as(ATTENTION):
            self._attend(batch, residual, scale, total)

    def _attend(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        program = batch.program
        heads = self._heads
        rope_table = self._rope.record(batch)
        x = query_input = self.write_kv(batch, residual)
        if self._query_down:
            down, norm = self._query_down
            query_input = norm.record(batch, batch.project("query latents", [down], x), into="query latents")
        if self._own_indexer:
            self._own_indexer.choose(batch, x, query_input)
        selected = self._indexer.selection(batch).positions if self._indexer else None
        queries = batch.project("queries", [self._query], query_input)
        absorbed = batch.buffer(f"absorbed {heads}", latent_values(heads.rank, heads.rotary), heads.queries)
        latents = batch.buffer(f"attended {heads}", activation_width(heads.rank), heads.queries)
        attended = batch.activations("attended", self._output.columns)
        stride = heads.nope + heads.rotary
        attention.rotate(program, queries, heads.nope, heads.queries, stride, rope_table, self._is_interleaved)
        if self._keys:
            parts = batch.buffer(f"plain {heads}", activation_width(heads.nope), heads.queries)
            attention.absorb_transposed(program, self._keys, queries, heads, parts, absorbed)
        else:
            attention.absorb(program, self._up, queries, heads, absorbed)
        location = batch.kv_location(self._kv)
        partials = batch.partials(heads.queries, heads.rank)
        attention.attend_latent(program, absorbed, heads, location, selected, self._scale, partials, latents)
        attention.expand(program, self._up, latents, heads, attended)
        ops.add_scaled(program, batch.project("projected", [self._output], attended), scale, total)
