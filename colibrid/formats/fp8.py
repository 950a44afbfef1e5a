"""FP8 checkpoints: each matrix has a second tensor, with a scale for every block of 128 by 128."""

from pathlib import Path

from msgspec.structs import replace

from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FLOATS, Tensor
from colibrid.ipc.protocol import SCALES

FP8 = "fp8-e4m3-b128-v1"
USE_THE_ORIGINAL = "Use the unquantised (BF16) model that it was made from, which `colibrid pull` quantises, or a GGUF"
_BLOCK = 128


def block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // _BLOCK) for size in shape)


def pair_scales(tensors: dict[str, Tensor], folder: Path) -> None:
    for name, tensor in [each for each in tensors.items() if each[1].encoding == "f8_e4m3"]:
        scales = tensors.pop(f"{name}_scale_inv", None)
        expected = block_counts(tensor.shape)
        if scales is None or len(expected) != 2 or scales.shape != expected or scales.encoding not in FLOATS:
            raise ColibriError(
                f"{name} in {folder / tensor.file} is FP8, but no shard has a {name}_scale_inv of floats, shaped "
                f"{expected}. Only FP8 matrices with a scale for each block of {_BLOCK} by {_BLOCK} are supported. "
                + USE_THE_ORIGINAL
            )
        tensors[name] = replace(tensor, encoding=FP8)
        tensors[name + SCALES] = scales
