"""Alibaba's multimodal Qwen3.8-Flash-Next, of which we run the text model."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models.common.qwen_hybrid import text_config_of
from colibri_client.models.qwen4_exp_text import Config, decoder_of


def build(config_json: str, parts: Parts) -> Decoder:
    return decoder_of(text_config_of(config_json, Config), parts)
