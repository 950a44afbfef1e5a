"""Alibaba's Qwen3-Next."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.config import Positive
from colibri_client.models.common.qwen_hybrid import HybridConfig, hybrid_decoder
from colibrid.common.documents import parse_json


class Config(HybridConfig, kw_only=True):
    num_experts_per_tok: Positive = 10
    norm_topk_prob: bool = True


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    return hybrid_decoder(config, parts, config.norm_topk_prob)
