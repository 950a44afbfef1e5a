"""A folder that `pull` wrote. docs/formats.md describes it."""

from contextlib import suppress
from pathlib import Path

import msgspec

from colibrid.documents import parse_json, read_json
from colibrid.errors import ColibriError
from colibrid.formats.checkpoint import require_plain_names
from colibrid.formats.families import grid_of
from colibrid.formats.manifest import EXPERT_MATRICES, Expert, Manifest, Stamp, Tensor
from colibrid.formats.safetensors import Size, read_shard

LABEL_FILE = "colibrid.json"
FORMAT_VERSION = 1
METADATA_KEY = "colibrid.tensors"


class _Versioned(msgspec.Struct):
    format: int


class Label(_Versioned):
    quant: str
    source: str  # a hub id, or a checkpoint's path
    revision: str  # the hub's commit, or the checkpoint's identity
    digest: str  # of the shards' bytes and the config
    shards: list[str]
    documents: list[str]


class Packed(msgspec.Struct, array_like=True):
    """What a flat U8 tensor holds. Bytes past `nbytes` are padding."""

    encoding: str
    shape: tuple[Size, Size]
    nbytes: Size


def expert_tensor_name(layer: int, index: int, matrix: str) -> str:
    return f"experts.{layer}.{index}.{matrix}"


def read_label(folder: Path) -> Label:
    path = folder / LABEL_FILE
    if (version := read_json(path, _Versioned).format) != FORMAT_VERSION:
        raise ColibriError(f"{folder} has format {version}, and this colibrid reads {FORMAT_VERSION}. Upgrade colibrid")
    label = read_json(path, Label)
    require_plain_names(label.shards + label.documents, path)
    return label


def _read_tensors(path: Path) -> tuple[Stamp, dict[str, Tensor]]:
    stamp, tensors, metadata = read_shard(path)
    for name, packed in parse_json(metadata.get(METADATA_KEY, "{}"), dict[str, Packed], path).items():
        if name not in tensors or packed.nbytes > tensors[name].nbytes:
            raise ColibriError(f"{path} is damaged: it lacks the bytes of {name}. Pull the model again")
        tensors[name] = Tensor(packed.encoding, packed.shape, path.name, tensors[name].offset, packed.nbytes)
    return stamp, tensors


def read_converted(folder: Path) -> Manifest:
    label = read_label(folder)
    grid = grid_of(read_json(folder / "config.json", dict[str, object]), folder / "config.json")
    stamps = {name: Stamp.of((folder / name).stat()) for name in (LABEL_FILE, "config.json")}
    tensors: dict[str, Tensor] = {}
    for file in label.shards:
        stamps[file], found = _read_tensors(folder / file)
        tensors |= found

    def take(layer: int, index: int, matrix: str) -> Tensor:
        if (tensor := tensors.pop(expert_tensor_name(layer, index, matrix), None)) is None:
            raise ColibriError(f"no shard in {folder} holds expert {index} of layer {layer}. Pull the model again")
        return tensor

    experts = [
        Expert(layer, index, {matrix: take(layer, index, matrix) for matrix in EXPERT_MATRICES})
        for layer in grid.layers
        for index in grid.experts
    ]
    return Manifest(str(folder), label.digest, grid.family, label.quant, stamps, tensors, experts)


def delete_converted(folder: Path, source: str) -> None:
    """Only what `pull` wrote from `source`: anything else in the folder is the user's."""
    if not (folder / LABEL_FILE).exists() or (label := read_label(folder)).source != source:
        return
    for name in (*label.shards, *label.documents, LABEL_FILE):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # it holds other files, or is a mount point
        folder.rmdir()
