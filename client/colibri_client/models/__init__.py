"""One short file for each family, named after its `model_type`.

Each composes the sublayers in `layers`, and imports nothing above that.
"""

from collections.abc import Callable

import msgspec

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibri_client.models import deepseek_v3, gemma4, glm4_moe, glm_moe_dsa, granitemoe, mixtral, olmoe, qwen3_moe
from colibrid.common.documents import parse_json

BUILDERS: dict[str, Callable[[str, Parts], Decoder]] = {
    "granitemoe": granitemoe.build,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen3_moe": qwen3_moe.build,
    "deepseek_v3": deepseek_v3.build,
    "glm4_moe": glm4_moe.build,
    "glm_moe_dsa": glm_moe_dsa.build,
    "gemma4": gemma4.build_nested,
    "gemma4_text": gemma4.build,
}


class _Typed(msgspec.Struct):
    model_type: str


def build_decoder(config: str, parts: Parts) -> Decoder:
    """The daemon has refused any family that isn't listed, and any option that a family doesn't implement."""
    return BUILDERS[parse_json(config, _Typed, "config.json").model_type](config, parts)
