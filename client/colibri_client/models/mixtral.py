"""Mistral's Mixtral: Llama's attention, and a softmax over the chosen experts alone."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive, Scale
from colibrid.common.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    num_key_value_heads: Positive | None = 8
    sliding_window: Positive | None = None
    max_position_embeddings: Positive = 131072
    rms_norm_eps: Scale = 1e-5
    rope_theta: Scale = 1e6


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        window = config.sliding_window
        is_interleaved = config.has_interleaved_rows
        attention = Attention(layer, config.heads(), config.rope(), window=window, is_interleaved=is_interleaved)
        router = SoftmaxRouter(layer.matrix("block_sparse_moe.gate", config.experts), config.num_experts_per_tok)
        return attention, SparseMoe(layer, router, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
