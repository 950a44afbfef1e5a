"""Alibaba's multimodal Qwen3.5 and 3.6 MoE, of which we run the text model."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.qwen_hybrid import hybrid_decoder, text_config_of
from colibri_client.models.qwen3_5_moe_text import Config


def build(config_json: str, parts: Parts) -> Decoder:
    return hybrid_decoder(text_config_of(config_json, Config), parts)
