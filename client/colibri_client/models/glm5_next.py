"""Z.ai's multimodal GLM-5.3-Flash, of which we run the text model."""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import glm5_next_text
from colibri_client.models.common.config import text_config_of


def build(config_json: str, parts: Parts) -> Decoder:
    return glm5_next_text.build(text_config_of(config_json), parts)
