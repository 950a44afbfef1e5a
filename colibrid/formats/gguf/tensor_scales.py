"""NVFP4's tensor scales. A GGUF keeps them in a `.scale` tensor beside the weights, with one for each expert."""

import math
from pathlib import Path

from msgspec.structs import replace

from colibrid.common.errors import ColibriError
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.manifest import Tensor
from colibrid.formats.scales import ACTIVATION_SCALES
from colibrid.ipc.protocol import TENSOR_SCALE

_UNSCALED, _SCALED = "gguf-nvfp4-v1", "gguf-nvfp4-scaled-v1"


def take_tensor_scales(tensors: dict[str, Tensor], architecture: Architecture, path: Path) -> dict[str, Tensor]:
    """Remove the tensor scales from `tensors`, and return them by our names. Their matrices' encoding changes.

    Scales for activations are dropped.
    """
    for name in [name for name in tensors if name.rpartition(".")[2] in ACTIVATION_SCALES]:
        del tensors[name]
    taken = {}
    for name, matrix in list(tensors.items()):
        ours = architecture.our_name(name)
        if matrix.encoding != _UNSCALED or not ours:
            continue
        stem = name.removesuffix(".weight")
        # Gemma's own scale for each expert has this name too. It then holds both, and the router applies it.
        if f"{stem}.scale" not in tensors or architecture.our_name(f"{stem}.scale"):
            continue
        scale = tensors.pop(f"{stem}.scale")
        matrices = math.prod(matrix.shape[:-2])
        if (scale.encoding, math.prod(scale.shape)) != ("f32", matrices):
            raise ColibriError(f"{stem}.scale in {path} should be {matrices} F32 values, one for each matrix")
        tensors[name] = replace(matrix, encoding=_SCALED)
        taken[ours + TENSOR_SCALE] = scale
    return taken
