"""A checkpoint as transformers saves it, served where it lies."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec
import xxhash

from colibrid.documents import read_json
from colibrid.errors import ColibriError
from colibrid.formats.families import FAMILIES, Family, Grid, grid_of
from colibrid.formats.manifest import EXPERT_MATRICES, Expert, Manifest, Stamp, Tensor
from colibrid.formats.safetensors import read_shard

SHARD_INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def require_plain_names(names: list[str], origin: Path) -> list[str]:
    for name in names:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ColibriError(f"{origin} names {name!r}, which is not a file in its own folder")
    return names


def indexed_shards(index: Path) -> list[str]:
    return require_plain_names(sorted(set(read_json(index, _ShardIndex).weight_map.values())), index)


def _shard_names(folder: Path) -> list[str]:
    if (folder / SHARD_INDEX).exists():
        return indexed_shards(folder / SHARD_INDEX)
    names = {path.name for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    for stem, width, total in {(m[1], len(m[2]), m[3]) for m in map(_NUMBERED.fullmatch, names) if m}:
        names |= {f"{stem}-{number:0{width}}-of-{total}.safetensors" for number in range(1, int(total) + 1)}
    if not names:
        raise ColibriError(f"{folder} has no weights: model.safetensors is missing")
    return sorted(names)


def _canonical(name: str, family: Family) -> str:
    for alias, ending in family.aliases.items():
        if name.endswith(alias):
            return name.removesuffix(alias) + ending
    return name


def _split(tensor: Tensor, parts: int) -> list[Tensor]:
    """Cut a stack of matrices into equal runs of rows."""
    stacked, rows, columns = tensor.shape
    nbytes, shape = tensor.nbytes // parts, (stacked * rows // parts, columns)
    return [Tensor(tensor.encoding, shape, tensor.file, tensor.offset + part * nbytes, nbytes) for part in range(parts)]


def _take_experts(tensors: dict[str, Tensor], grid: Grid, folder: Path) -> list[Expert]:
    family = FAMILIES[grid.family]

    def take(name: str, is_shaped: Callable[[tuple[int, ...]], bool], expected: str) -> Tensor:
        if name not in tensors:
            raise ColibriError(f"no shard in {folder} holds {name}. Download or copy the model again")
        tensor = tensors.pop(name)
        if not (tensor.nbytes and is_shaped(tensor.shape)):
            raise ColibriError(f"{name} in {folder / tensor.file} has the shape {tensor.shape}; {expected}")
        return tensor

    def unstack(name: str, per_expert: int) -> list[Tensor]:
        count = len(grid.experts)
        expected = f"config.json says {count} experts"
        stack = take(name, lambda shape: len(shape) == 3 and shape[0] == count and not shape[1] % per_expert, expected)
        return _split(stack, count * per_expert)

    def matrices_of(layer: int) -> list[list[Tensor]]:
        if family.single and family.gate_up.format(layer=layer) not in tensors:
            names = [
                [family.single.format(layer=layer, index=index, matrix=matrix) for matrix in family.matrix_names]
                for index in grid.experts
            ]
            return [
                [take(name, lambda shape: len(shape) == 2, "it should be a matrix") for name in each] for each in names
            ]
        gate_up, down = unstack(family.gate_up.format(layer=layer), 2), unstack(family.down.format(layer=layer), 1)
        return [[*gate_up[2 * index : 2 * index + 2], down[index]] for index in grid.experts]

    return [
        Expert(layer, index, dict(zip(EXPERT_MATRICES, matrices, strict=True)))
        for layer in grid.layers
        for index, matrices in enumerate(matrices_of(layer))
    ]


def read_checkpoint(folder: Path) -> Manifest:
    config = read_json(folder / "config.json", dict[str, object])
    grid = grid_of(config, folder / "config.json")
    stamps: dict[str, Stamp] = {}
    tensors: dict[str, Tensor] = {}
    for file in _shard_names(folder):
        stamps[file], found, _ = read_shard(folder / file)
        for stored_name, tensor in found.items():
            name = _canonical(stored_name, FAMILIES[grid.family])
            if name in tensors:
                raise ColibriError(f"{name} is in both {folder / tensors[name].file} and {file}. Move one of them away")
            if tensor.encoding == "u8":
                raise ColibriError(f"{name} in {folder / file} is U8. Only BF16, F16 and F32 checkpoints are supported")
            tensors[name] = tensor
    # Hashing hundreds of GB is too slow, and sampling them would confuse fine-tunes.
    identity = xxhash.xxh3_128_hexdigest(msgspec.json.encode((config, stamps, tensors)))
    stamps["config.json"] = Stamp.of((folder / "config.json").stat())
    experts = _take_experts(tensors, grid, folder)
    [(quant, _)] = Counter(expert.matrices["down"].encoding for expert in experts).most_common(1)
    return Manifest(str(folder), identity, grid.family, quant, grid.top_k, stamps, tensors, experts)
