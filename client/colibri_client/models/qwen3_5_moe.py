"""Alibaba's multimodal Qwen3.5 and 3.6 MoE, of which we run the text model."""

from msgspec import Struct

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import qwen3_5_moe_text
from colibri_client.models.common.qwen_hybrid import hybrid_decoder
from colibrid.common.documents import parse_json


class Config(Struct):
    text_config: qwen3_5_moe_text.Config
    tie_word_embeddings: bool = False


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    return hybrid_decoder(config.text_config, parts)
