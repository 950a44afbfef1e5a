"""Alibaba's multimodal dense Qwen3.5 and 3.6. Its vision tower is in `towers`."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import qwen3_5_text
from colibri_client.models.common.config import text_config_of


def build(config_json: str, parts: Parts) -> Decoder:
    return qwen3_5_text.build(text_config_of(config_json), parts)
