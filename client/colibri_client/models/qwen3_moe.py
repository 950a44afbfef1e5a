"""Alibaba's Qwen3 MoE: a Llama shape that normalises each head's query and key."""

from colibri_client.layers.attention import Attention, QueryKeyNorm
from colibri_client.layers.decoder import Block, Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Parts
from colibri_client.models.config import MixtureConfig, Positive
from colibri_client.models.llama_shape import llama_shape
from colibrid.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    moe_intermediate_size: Positive
    num_experts_per_tok: Positive = 8
    norm_topk_prob: bool = False
    num_key_value_heads: Positive | None = 4
    max_position_embeddings: Positive = 32768


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    dim, norm = config.hidden_size, QueryKeyNorm(config.rms_norm_eps, per_head=True)

    def blocks(index: int, layer: str) -> tuple[Block, Block]:
        attention = Attention(parts, f"{layer}.self_attn", dim, config.heads(), config.rope(), norm=norm)
        router = parts.weights.matrix(f"{layer}.mlp.gate.weight", config.experts, dim)
        sizes = (config.num_experts_per_tok, config.moe_intermediate_size)
        return attention, SparseMoe(parts, index, router, *sizes, renormalise=config.norm_topk_prob)

    return llama_shape(config, parts, blocks)
