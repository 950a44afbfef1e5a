"""One short file for each family, named after its `model_type`."""

import itertools
from collections.abc import Callable

import msgspec

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Parts
from colibri_client.models import granitemoe, mixtral, olmoe, qwen3_moe
from colibrid.documents import parse_json

BUILDERS: dict[str, Callable[[str, Parts], Decoder]] = {
    "granitemoe": granitemoe.build,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen3_moe": qwen3_moe.build,
}


class _Typed(msgspec.Struct):
    model_type: str


def build_decoder(config: str, parts: Parts) -> Decoder:
    """The daemon has refused any family that isn't listed."""
    decoder = BUILDERS[parse_json(config, _Typed, "config.json").model_type](config, parts)
    mixtures = [(norm, block) for norm, block in decoder.blocks if isinstance(block, SparseMoe)]
    for (_, mixture), following in itertools.pairwise(mixtures):
        mixture.following = following
    return decoder
