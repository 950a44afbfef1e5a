"""Alibaba's dense Qwen3: Llama, with a norm on each head's query and key."""

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive, RopeConfig
from colibrid.common.documents import parse_json


class Config(RopeConfig, kw_only=True):
    intermediate_size: Positive
    head_dim: Positive | None = 128
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        attention = Attention(layer, heads, config.rope(), norms=query_key_norms(layer, heads.dim, heads.dim))
        return attention, Mlp(layer, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
