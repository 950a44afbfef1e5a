"""The text model of Alibaba's Qwen3.5 and 3.6 MoE."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.qwen_hybrid import HybridConfig, hybrid_decoder
from colibrid.common.documents import parse_json

Config = HybridConfig


def build(config_json: str, parts: Parts) -> Decoder:
    return hybrid_decoder(parse_json(config_json, Config, "config.json"), parts)
