"""Thinking Machines' multimodal Inkling 2 Mini, of which we run the text model."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import inkling2_loop_text
from colibri_client.models.common.config import text_config_of


def build(config_json: str, parts: Parts) -> Decoder:
    return inkling2_loop_text.build(text_config_of(config_json), parts)
