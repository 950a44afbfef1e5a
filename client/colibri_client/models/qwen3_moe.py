"""Alibaba's Qwen3 MoE: Llama's attention, but it normalises each head's query and key."""

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive
from colibrid.common.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    moe_intermediate_size: Positive
    intermediate_size: Positive = 6144
    num_experts_per_tok: Positive = 8
    norm_topk_prob: bool = False
    num_key_value_heads: Positive | None = 4
    max_position_embeddings: Positive = 32768


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        attention = Attention(layer, heads, config.rope(), norms=query_key_norms(layer, heads.dim, heads.dim))
        if not layer.has_experts:
            return attention, Mlp(layer, config.intermediate_size)
        router = SoftmaxRouter(
            layer.matrix("mlp.gate", config.experts), config.num_experts_per_tok, config.norm_topk_prob
        )
        return attention, SparseMoe(layer, router, config.moe_intermediate_size)

    return causal_lm(config, parts, sublayers)
