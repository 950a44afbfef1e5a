"""Meta's Llama: grouped-query attention and a gated MLP in every layer."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive, RopeConfig
from colibrid.common.documents import parse_json


class Config(RopeConfig, kw_only=True):
    intermediate_size: Positive


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    rope = config.rope().with_stored_divisors(parts.weights)

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        attention = Attention(layer, config.heads(), rope, is_interleaved=config.has_interleaved_rows)
        return attention, Mlp(layer, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
