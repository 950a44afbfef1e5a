"""The text model of Alibaba's dense Qwen3.5 and 3.6."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.config import Positive
from colibri_client.models.common.qwen_hybrid import HybridConfig, hybrid_decoder
from colibrid.common.documents import parse_json


class Config(HybridConfig, kw_only=True):
    intermediate_size: Positive = 12288
    num_key_value_heads: Positive | None = 4


def build(config_json: str, parts: Parts) -> Decoder:
    return hybrid_decoder(parse_json(config_json, Config, "config.json"), parts)
