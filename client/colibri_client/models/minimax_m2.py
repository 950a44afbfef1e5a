"""MiniMax M2: OLMoE's norms over all heads at once, RoPE on part of each head, and a sigmoid router."""

import numpy as np

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SigmoidRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive, Scale
from colibrid.common.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 128
    rotary_dim: Positive | None = None  # the release's way to say partial_rotary_factor
    num_experts_per_tok: Positive = 8
    max_position_embeddings: Positive = 196608
    rope_theta: Scale = 5e6


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()
    rope = config.rope(None if config.rotary_fraction else config.rotary_dim)
    unscaled = np.ones(config.experts, np.float32)

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        norms = query_key_norms(layer, heads.queries * heads.dim, heads.kv * heads.dim)
        matrix = layer.matrix("block_sparse_moe.gate", config.experts)
        bias = layer.vector("block_sparse_moe.e_score_correction_bias", config.experts)
        router = SigmoidRouter(matrix, config.num_experts_per_tok, bias, 1, 1, renormalise=True, expert_scales=unscaled)
        return Attention(layer, heads, rope, norms=norms), SparseMoe(layer, router, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
