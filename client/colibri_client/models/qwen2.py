"""Alibaba's Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive, RopeConfig
from colibrid.common.documents import parse_json


class Config(RopeConfig, kw_only=True):
    intermediate_size: Positive
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        attention = Attention(layer, config.heads(), config.rope(), has_bias=True)
        return attention, Mlp(layer, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
