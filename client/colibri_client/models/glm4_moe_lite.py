"""Z.ai's GLM-4.7-Flash: DeepSeek V3, with other defaults."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive, Scale
from colibri_client.models.common.deepseek import LatentConfig
from colibrid.common.documents import parse_json


class Config(LatentConfig, kw_only=True):
    num_experts_per_tok: Positive = 4
    routed_scaling_factor: Scale = 1.8
    max_position_embeddings: Positive = 202752
    rms_norm_eps: Scale = 1e-5


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    return causal_lm(config, parts, lambda layer: (config.attention(layer), config.feed_forward(layer)))
