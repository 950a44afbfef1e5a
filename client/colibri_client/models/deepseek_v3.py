"""DeepSeek V3 and R1: latent attention, stretched by YaRN, and experts chosen from the strongest groups."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive
from colibri_client.models.common.deepseek import LatentConfig
from colibrid.common.documents import parse_json


class Config(LatentConfig, kw_only=True):
    n_group: Positive = 8
    topk_group: Positive = 4
    max_position_embeddings: Positive = 4096


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    return causal_lm(config, parts, lambda layer: (config.attention(layer), config.feed_forward(layer)))
