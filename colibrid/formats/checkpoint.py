"""A checkpoint as transformers saves it, or a container as colibri does, served where it lies."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from colibrid.documents import read_json
from colibrid.errors import ColibriError
from colibrid.formats import colibri, fp8
from colibrid.formats.experts import MissingExpertError, take_experts
from colibrid.formats.families import FAMILIES, Family
from colibrid.formats.grid import Config, Grid, grid_of
from colibrid.formats.manifest import Expert, Manifest, Stamp, Tensor
from colibrid.formats.safetensors import Shard, read_shard

SHARD_INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_COPIES = re.compile(r"\.(embed_tokens|shared_head\.head)\.")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def require_plain_names(names: list[str], origin: Path) -> list[str]:
    for name in names:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ColibriError(f"{origin} names {name!r}, which is not a file in its own folder")
    return names


def indexed_shards(index: Path) -> list[str]:
    return require_plain_names(sorted(set(read_json(index, _ShardIndex).weight_map.values())), index)


def shard_names(folder: Path) -> list[str]:
    # A container has no index of its own: one that is there came with the source's small files.
    if (folder / SHARD_INDEX).exists() and not (folder / colibri.FIRST_SHARD).exists():
        return indexed_shards(folder / SHARD_INDEX)
    names = {path.name for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    for stem, width, total in {(m[1], len(m[2]), m[3]) for m in map(_NUMBERED.fullmatch, names) if m}:
        names |= {f"{stem}-{number:0{width}}-of-{total}.safetensors" for number in range(1, int(total) + 1)}
    if not names:
        raise ColibriError(f"{folder} has no weights: model.safetensors is missing")
    return sorted(names)


def _gather(shards: dict[str, Shard], family: Family, folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file, shard in shards.items():
        for stored_name, tensor in shard.tensors.items():
            name = stored_name
            for alias, ours in family.aliases.items():
                name = name.replace(alias, ours)
            if name in tensors:
                raise ColibriError(f"{name} is in both {folder / tensors[name].file} and {file}. Move one of them away")
            if not name.startswith(family.ignored):
                tensors[name] = tensor
    return tensors


def take_extra_layers(tensors: dict[str, Tensor], grid: Grid) -> dict[str, Tensor]:
    """Of those past the last layer, return the first MTP layer's, without its copies of the embeddings and head."""
    extra = {name: int(match[1]) for name in tensors if (match := _LAYER.match(name)) and int(match[1]) >= grid.depth}
    taken = {name: tensors.pop(name) for name in extra}
    return {
        name: tensor
        for name, tensor in taken.items()
        if extra[name] == grid.depth and FAMILIES[grid.family].has_mtp and not _COPIES.search(name)
    }


def add_mtp(
    manifest: Manifest,
    tensors: dict[str, Tensor],
    grid: Grid,
    take: Callable[[dict[str, Tensor], Grid, int, Path], list[Expert]],
) -> None:
    """A model runs without it, so one that is partly there is left out."""
    try:
        experts = take(tensors, grid, grid.depth, Path(manifest.folder))
    except MissingExpertError:
        experts = []
    if not experts or f"model.layers.{grid.depth}.eh_proj.weight" not in tensors:
        manifest.warnings.append(f"its MTP head, layer {grid.depth}, is incomplete, so it will not draft tokens")
        return
    manifest.dense |= tensors
    manifest.experts += experts
    manifest.mtp_layer = grid.depth
    matrices = [*tensors.values(), *(matrix for expert in experts for matrix in expert.matrices.values())]
    if coarse := min({each.encoding[:4] for each in matrices} & {"int2", "int3", "int4"}, default=None):
        manifest.warnings.append(
            f"its MTP head is stored at {coarse}, and such a head's drafts are seldom right. Answers are not "
            "affected. For faster ones, get a container with an int8 head"
        )


def lasting(stamp: Stamp, path: Path) -> Stamp:
    """A device's number can change at a reboot. Most file systems have an id that doesn't."""
    with suppress(OSError):
        return msgspec.structs.replace(stamp, device=os.statvfs(path).f_fsid or stamp.device)
    return stamp


def assemble(config: Config, shards: dict[str, Shard], folder: Path) -> Manifest:
    """From headers alone: the files needn't be there yet."""
    grid = grid_of(config, folder / "config.json")
    tensors = _gather(shards, FAMILIES[grid.family], folder)
    stamps = {file: shard.stamp for file, shard in shards.items()}
    # Hashing hundreds of GB is too slow, and sampling them would confuse fine-tunes.
    files = {file: lasting(stamp, folder / file) for file, stamp in stamps.items()}
    identity = xxhash.xxh3_128_hexdigest(msgspec.json.encode((config, files, tensors)))
    if colibri.is_container(tensors):
        colibri.pair_scales(tensors, shards, config, folder)
    fp8.pair_scales(tensors, folder)
    for name, tensor in tensors.items():
        if tensor.encoding not in ("f32", "f16", "bf16") and not tensor.encoding.endswith("-v1"):
            raise ColibriError(
                f"{name} in {folder / tensor.file} is {tensor.encoding.upper()}, with no scales that we know. Only "
                "BF16, F16, F32 and FP8 checkpoints, and colibri's containers, are supported"
            )
    mtp = take_extra_layers(tensors, grid)
    experts: list[Expert] = [each for layer in grid.layers for each in take_experts(tensors, grid, layer, folder)]
    [(encoding, _)] = Counter(expert.matrices["down"].encoding for expert in experts).most_common(1)
    quant = encoding.removesuffix("-v1")
    manifest = Manifest(str(folder), identity, grid.family, quant, grid.top_k, stamps, tensors, experts)
    if mtp:
        add_mtp(manifest, mtp, grid, take_experts)
    return manifest


def read_checkpoint(folder: Path) -> Manifest:
    stamp, config = Stamp.of((folder / "config.json").stat()), read_json(folder / "config.json", Config)
    grid_of(config, folder / "config.json")  # an unknown family matters more than a missing shard
    manifest = assemble(config, {file: read_shard(folder / file) for file in shard_names(folder)}, folder)
    manifest.stamps["config.json"] = stamp
    return manifest
