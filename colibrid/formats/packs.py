"""A pack: a safetensors file with one flat tensor for each expert, as it lies in memory or as zstd frames."""

import array
from pathlib import Path
from typing import Annotated

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import LARGEST_BLOCK_BYTES
from colibrid.formats.safetensors import Shard

FRAMES_KEY = "colibrid.frames"
_Sizes = list[Annotated[int, msgspec.Meta(gt=0, le=LARGEST_BLOCK_BYTES)]]


def expert_name(layer: int, index: int) -> str:
    return f"experts.{layer}.{index}"


def layer_file(layer: int) -> str:
    return f"experts-{layer:03}.safetensors"


def read_frames(shard: Shard, path: Path) -> dict[str, bytes]:
    """For each compressed expert, its blocks' stored sizes."""
    frames = parse_json(shard.metadata.get(FRAMES_KEY, "{}"), dict[str, _Sizes], path)
    for name, sizes in frames.items():
        if name not in shard.tensors or not 0 < sum(sizes) <= shard.tensors[name].nbytes:
            raise ColibriError(f"{path} is damaged: it lacks the bytes of {name}. Download or copy it again")
    return {name: array.array("I", sizes).tobytes() for name, sizes in frames.items()}
