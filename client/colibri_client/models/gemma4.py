"""Google's multimodal Gemma 4 MoE. Its vision tower is in `towers`."""

from msgspec import Struct

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import gemma4_text
from colibrid.common.documents import parse_json


class Config(Struct):
    text_config: gemma4_text.Config


def build(config_json: str, parts: Parts) -> Decoder:
    return gemma4_text.decoder_of(parse_json(config_json, Config, "config.json").text_config, parts)
