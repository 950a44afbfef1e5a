"""What the daemon knows of a tower. Its tensors are named as a decoder's are, so that the same blocks load them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FileStamp, HeaderChecksum, Manifest, Tensor, lasting
from colibrid.formats.state_layout import StateLayout
from colibrid.ipc.protocol import FIRST_MLP, TowerConfig

# What `pull` writes beside a converted model, and beside a GGUF.
PULLED_TOWER = "colibrid-tower.safetensors"
PULLED_MMPROJ = "colibrid-mmproj.gguf"
UNFINISHED = ".partial"  # follows either name until the file is whole

_FUSED = "self_attn.qkv_proj"


class NoTowerError(ColibriError):
    """The model sees no images, as it is. The message says why, and what would help."""


class TowerManifest(Manifest, kw_only=True):
    config: TowerConfig


class TensorNames(NamedTuple):
    """From a format's names to ours. Both leave out `.weight` and `.bias`."""

    layers: str  # what comes before a layer's number
    layer: Mapping[str, str]  # what follows it
    outer: Mapping[str, str]

    def our_name(self, name: str) -> str | None:
        match = re.fullmatch(r"(.+?)(\.weight|\.bias)?", name, re.DOTALL)
        stem, suffix = (match[1], match[2] or ".weight") if match else ("", "")
        if in_layer := re.fullmatch(rf"{re.escape(self.layers)}(\d{{1,4}})\.(.+)", stem, re.ASCII):
            ours = self.layer.get(in_layer[2])
            return ours and f"model.layers.{int(in_layer[1])}.{ours}{suffix}"
        return self.outer[stem] + suffix if stem in self.outer else None


def _thirds(tensor: Tensor) -> list[Tensor]:
    shape = (tensor.shape[0] // 3, *tensor.shape[1:])
    nbytes = tensor.nbytes // 3
    return [Tensor(tensor.encoding, shape, tensor.file, tensor.offset + part * nbytes, nbytes) for part in range(3)]


def renamed(stored: Mapping[str, Tensor], names: TensorNames, origin: object) -> dict[str, Tensor]:
    """Refuses a tensor that we would not use, since the tower would then see wrongly."""
    tensors: dict[str, Tensor] = {}
    for theirs, tensor in stored.items():
        ours = names.our_name(theirs)
        if not ours or not tensor.shape:
            raise NoTowerError(f"the vision tower in {origin} has the tensor {theirs:.100}, which is not supported")
        if _FUSED in ours:
            three = (ours.replace(_FUSED, f"self_attn.{x}_proj") for x in "qkv")
            tensors.update(zip(three, _thirds(tensor), strict=True))
        elif ours.startswith("patches."):  # a convolution over whole patches is a matrix
            tensors[ours] = msgspec.structs.replace(tensor, shape=_as_matrix(tensor.shape))
        else:
            tensors[ours] = tensor
    if FIRST_MLP not in tensors:
        raise NoTowerError(f"{origin} holds only a part of a vision tower. Download or copy it again")
    return tensors


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape


def checked_config(values: Mapping[str, object], origin: object) -> TowerConfig:
    try:
        return msgspec.convert(values, TowerConfig)
    except msgspec.ValidationError as error:
        raise NoTowerError(f"the vision tower in {origin} is not supported: {error}") from error


def assemble(
    model: Manifest,
    config: TowerConfig,
    tensors: dict[str, Tensor],
    folder: Path,
    files: Mapping[str, tuple[FileStamp, HeaderChecksum]],
) -> TowerManifest:
    if f"model.layers.{config.layers}.input_layernorm.weight" in tensors:
        raise NoTowerError(f"the vision tower in {folder} has more than the {config.layers} layers that it declares")
    stamps = {name: stamp for name, (stamp, _) in files.items()}
    described = (config, [lasting(stamp, folder / name) for name, stamp in stamps.items()])
    return TowerManifest(
        folder=str(folder),
        identity=xxhash.xxh3_128_hexdigest(msgspec.json.encode(described)),
        family=model.family,
        quant=tensors[FIRST_MLP].encoding,
        top_k=0,
        stamps=stamps,
        dense=tensors,
        experts=[],
        first_file=tensors[FIRST_MLP].file,
        headers={name: header for name, (_, header) in files.items()},
        state=StateLayout(has_one_layer=True),
        config=config,
    )
