"""Mistral's Mixtral: a Llama shape, with a softmax over the chosen experts alone."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Block, Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Parts
from colibri_client.models.config import MixtureConfig, Positive, Scale
from colibri_client.models.llama_shape import llama_shape
from colibrid.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    rms_norm_eps: Scale = 1e-5
    rope_theta: Scale = 1e6


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    dim, heads = config.hidden_size, config.heads()

    def blocks(index: int, layer: str) -> tuple[Block, Block]:
        router = parts.weights.matrix(f"{layer}.block_sparse_moe.gate.weight", config.experts, dim)
        return (
            Attention(parts, f"{layer}.self_attn", dim, heads, config.rope()),
            SparseMoe(parts, index, router, config.num_experts_per_tok, config.intermediate_size),
        )

    return llama_shape(config, parts, blocks)
