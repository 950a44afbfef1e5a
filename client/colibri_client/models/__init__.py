"""One short file for each family, named after its `model_type`.

Each defines `build`, which composes the sublayers in `layers`, and imports nothing above that.
"""

from collections.abc import Callable

import msgspec

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Parts
from colibrid.common.discovery import modules_in
from colibrid.common.documents import parse_json

BUILDERS: dict[str, Callable[[str, Parts], Decoder]] = {
    name: module.build for name, module in modules_in(__name__).items()
}


class _Typed(msgspec.Struct):
    model_type: str


def build_decoder(config: str, parts: Parts) -> Decoder:
    """The daemon has refused any family that has no file, and any option that a family doesn't implement."""
    return BUILDERS[parse_json(config, _Typed, "config.json").model_type](config, parts)
