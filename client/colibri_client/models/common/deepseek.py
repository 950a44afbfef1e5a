"""What DeepSeek V3 and the GLMs share: leading dense layers, a sigmoid router, shared experts, and latent attention."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from colibri_client.layers.indexer import Indexer
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Sublayer
from colibri_client.layers.routers import SigmoidRouter
from colibri_client.models.common.config import MixtureConfig, Positive, Scale
from colibri_kernels.ops import SILU, Activation
from colibri_kernels.ops.attention import Heads, LatentHeads, Selection
from colibrid.common.errors import ColibriError


class SigmoidConfig(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    moe_intermediate_size: Positive
    num_experts_per_tok: Positive = 8
    n_shared_experts: Annotated[int, Meta(ge=0, le=1024)] = 1
    n_group: Positive = 1
    topk_group: Positive = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Scale = 2.5

    def feed_forward(self, layer: Layer, activation: Activation = SILU) -> Sublayer:
        if not layer.has_experts:
            return Mlp(layer, self.intermediate_size, activation=activation)
        experts = self.experts
        groups = (self.n_group, self.topk_group)
        width = self.moe_intermediate_size
        size, rest = divmod(experts, self.n_group)
        if rest or (self.topk_group < self.n_group and (size < 2 or size * self.topk_group < self.num_experts_per_tok)):
            raise ColibriError(f"config.json's n_group and topk_group of {groups} don't suit its {experts} experts")
        matrix = layer.matrix("mlp.gate", experts)
        bias = layer.vector("mlp.gate.e_score_correction_bias", experts)
        scales = np.full(experts, self.routed_scaling_factor, np.float32)
        router = SigmoidRouter(matrix, self.num_experts_per_tok, bias, *groups, self.norm_topk_prob, scales)
        shared = None
        if self.n_shared_experts:
            shared = Mlp(layer, width * self.n_shared_experts, "mlp.shared_experts", activation=activation)
        return SparseMoe(layer, router, width, shared=shared, activation=activation)


class LatentConfig(SigmoidConfig, kw_only=True):
    q_lora_rank: Positive | None
    kv_lora_rank: Positive
    qk_nope_head_dim: Positive
    qk_rope_head_dim: Positive
    v_head_dim: Positive
    rope_interleave: bool = True

    def attention(self, layer: Layer, indexer: Indexer | Selection | None = None) -> LatentAttention:
        """`head_dim` plays no part: configs disagree on what it means."""
        sizes = (self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim)
        return LatentAttention(
            layer,
            LatentHeads(self.num_attention_heads, *sizes),
            self.q_lora_rank,
            self.rope(self.qk_rope_head_dim) if self.qk_rope_head_dim else None,
            is_interleaved=self.rope_interleave,
            gain=self.score_gain(),
            indexer=indexer,
        )


class IndexedConfig(LatentConfig, kw_only=True):
    q_lora_rank: Positive
    index_n_heads: Positive = 32
    index_head_dim: Positive = 128
    index_topk: Annotated[int, Meta(gt=0, le=1 << 16)] = 2048

    def indexer(self, layer: Layer, is_interleaved: bool) -> Indexer:
        heads = Heads(self.index_n_heads, 1, self.index_head_dim)
        rope = self.rope(self.qk_rope_head_dim)
        return Indexer(layer, heads, self.q_lora_rank, rope, self.index_topk, is_interleaved)
