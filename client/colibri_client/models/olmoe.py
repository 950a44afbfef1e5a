"""Ai2's OLMoE: a Llama shape that normalises all of a token's queries, and all of its keys, as one row."""

from colibri_client.layers.attention import Attention, QueryKeyNorm
from colibri_client.layers.decoder import Block, Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Parts
from colibri_client.models.config import MixtureConfig, Positive, Scale
from colibri_client.models.llama_shape import llama_shape
from colibrid.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    num_experts_per_tok: Positive = 8
    norm_topk_prob: bool = False
    max_position_embeddings: Positive = 4096
    rms_norm_eps: Scale = 1e-5


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    dim, heads = config.hidden_size, config.heads()
    norm = QueryKeyNorm(config.rms_norm_eps, per_head=False)

    def blocks(index: int, layer: str) -> tuple[Block, Block]:
        router = parts.weights.matrix(f"{layer}.mlp.gate.weight", config.experts, dim)
        top_k, width = config.num_experts_per_tok, config.intermediate_size
        return (
            Attention(parts, f"{layer}.self_attn", dim, heads, config.rope(), norm=norm),
            SparseMoe(parts, index, router, top_k, width, renormalise=config.norm_topk_prob),
        )

    return llama_shape(config, parts, blocks)
