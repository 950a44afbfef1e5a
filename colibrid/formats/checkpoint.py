"""A checkpoint as transformers saves it, or a container as colibri does, served where it lies."""

import re
from collections import Counter
from pathlib import Path

import msgspec
import xxhash

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.documents import read_json
from colibrid.common.errors import ColibriError
from colibrid.formats import colibri
from colibrid.formats.config_values import Config
from colibrid.formats.expert_layout import expert_layout_of
from colibrid.formats.experts import take_experts
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.family import Family
from colibrid.formats.manifest import (
    Expert,
    FileStamp,
    Manifest,
    Tensor,
    lasting,
    mlp_matrices,
    require_plain_names,
)
from colibrid.formats.mtp import add_mtp, take_extra_layers
from colibrid.formats.safetensors import Shard, read_shard
from colibrid.formats.scales import pair_scales
from colibrid.formats.tables import take_tables
from colibrid.ipc.protocol import INTEGERS, SCALE_SUFFIXES

SHARD_INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def indexed_shards(index: Path) -> list[str]:
    return require_plain_names(sorted(set(read_json(index, ShardIndex).weight_map.values())), index)


def shard_names(folder: Path) -> list[str]:
    # A container has no index of its own: one that is there came with the source's small files.
    if (folder / SHARD_INDEX).exists() and not (folder / colibri.FIRST_SHARD).exists():
        return indexed_shards(folder / SHARD_INDEX)
    names = {path.name for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    # Add the missing members of each numbered set, so that their absence is reported.
    matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
    for stem, width, total in {(match[1], len(match[2]), match[3]) for match in matches}:
        names |= {f"{stem}-{number:0{width}}-of-{total}.safetensors" for number in range(1, int(total) + 1)}
    odd = [name for name in names if name.encode(errors="replace").decode() != name]
    if odd:
        raise ColibriError(f"a file's name is not UTF-8, in {str(folder / odd[0])!r}. Rename it")
    if not names:
        raise ColibriError(f"{folder} has no weights: model.safetensors is missing")
    return sorted(names)


def _our_name(name: str, family: Family, depth: int) -> str:
    if family.rename:
        name = family.rename(name)
    for alias, ours in family.aliases.items():
        name = name.replace(alias, ours)
    if family.may_embed and name.startswith(("embed_tokens.", "layers.", "norm.")):
        return f"model.{name}"
    for start, ours in family.mtp_names.items():
        if name.startswith(start):
            return f"model.layers.{depth}.{ours}{name.removeprefix(start)}"
    return name


def _gather(shards: dict[str, Shard], family: Family, depth: int, folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file, shard in shards.items():
        for stored_name, tensor in shard.tensors.items():
            name = _our_name(stored_name, family, depth)
            if name in tensors:
                raise ColibriError(f"{name} is in both {folder / tensors[name].file} and {file}. Move one of them away")
            if not name.startswith(family.ignored):
                tensors[name] = tensor
    return tensors


def assemble(config: Config, shards: dict[str, Shard], folder: Path) -> Manifest:
    """Build a manifest from headers alone. The files needn't be there yet."""
    layout = expert_layout_of(config, folder / "config.json")
    family = FAMILIES[layout.family]
    tensors = _gather(shards, family, layout.depth, folder)
    stamps = {file: shard.stamp for file, shard in shards.items()}
    # Hashing hundreds of GB is too slow, and sampling them would confuse fine-tunes.
    files = {file: lasting(stamp, folder / file) for file, stamp in stamps.items()}
    identity = xxhash.xxh3_128_hexdigest(msgspec.json.encode((config, files, tensors)))
    tables = take_tables(tensors, family, folder)
    if colibri.is_container(tensors):
        colibri.pair_scales(tensors, shards, config, folder)
    pair_scales(tensors, folder)
    for name, tensor in tensors.items():
        is_integer = tensor.encoding in INTEGERS and name.endswith(family.integer_tensors)
        if tensor.encoding not in ENCODINGS and not is_integer and not name.endswith(SCALE_SUFFIXES):
            raise ColibriError(
                f"{name} in {folder / tensor.file} is {tensor.encoding.upper()}, with no scales that we know. Only "
                "BF16, F16, F32, FP8, FP4 and pack-quantized int4 checkpoints, and colibri's containers, are supported"
            )
    mtp = take_extra_layers(tensors, layout)
    experts: list[Expert] = [each for layer in layout.layers for each in take_experts(tensors, layout, layer, folder)]
    matrices = [expert.matrices["down"] for expert in experts] or mlp_matrices(tensors, folder)
    [(encoding, _)] = Counter(each.encoding for each in matrices).most_common(1)
    quant = encoding.removesuffix("-v1").removesuffix("-transposed")
    manifest = Manifest(str(folder), identity, layout.family, quant, layout.top_k, stamps, tensors, experts)
    manifest.state = layout.state
    manifest.tables = tables
    manifest.headers = {file: shard.header for file, shard in shards.items()}
    if mtp:
        add_mtp(manifest, mtp, layout, take_experts)
    return manifest


def read_checkpoint(folder: Path) -> Manifest:
    stamp = FileStamp.of((folder / "config.json").stat())
    config = read_json(folder / "config.json", Config)
    expert_layout_of(config, folder / "config.json")  # Report an unknown family before any missing shard.
    manifest = assemble(config, {file: read_shard(folder / file) for file in shard_names(folder)}, folder)
    manifest.stamps["config.json"] = stamp
    return manifest
