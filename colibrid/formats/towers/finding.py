"""From a model's manifest to its tower's, wherever that lies."""

from contextlib import suppress
from pathlib import Path

from colibrid.common.documents import Versioned, parse_json, read_json, require_format
from colibrid.common.errors import ColibriError
from colibrid.formats import converted, downloads, partial_copies
from colibrid.formats.checkpoint import SHARD_INDEX, ShardIndex
from colibrid.formats.config_values import Config
from colibrid.formats.families import FAMILIES
from colibrid.formats.gguf.header import read_header
from colibrid.formats.gguf.quant_names import quant_name_of
from colibrid.formats.manifest import FileStamp, HeaderChecksum, Manifest
from colibrid.formats.safetensors import read_shard
from colibrid.formats.towers import checkpoints, mmproj
from colibrid.formats.towers.manifest import PULLED_TOWER, NoTowerError, TowerManifest, assemble
from colibrid.ipc.protocol import FIRST_MLP, TowerConfig, TowerKind

METADATA_KEY = "colibrid.tower"
FORMAT_VERSION = 1


class TowerMetadata(Versioned):
    config: TowerConfig


def kind_of(model: Manifest) -> TowerKind | None:
    """Of the tower that the model may have. A checkpoint whose config is the text model's alone has none."""
    family = FAMILIES[model.family]
    return family.tower if family.is_multimodal or model.first_file else None


def _pulled_without(source: str) -> NoTowerError:
    return NoTowerError(f"it was pulled without its vision tower. Run its `colibrid pull {source}` again to get that")


def _of_converted(model: Manifest) -> TowerManifest:
    path = model.path / PULLED_TOWER
    if not path.exists():
        raise _pulled_without(converted.read_metadata(model.path).source)
    shard = read_shard(path)
    text = shard.metadata.get(METADATA_KEY, "{}")
    require_format(parse_json(text, Versioned, path).format, FORMAT_VERSION, path)
    if FIRST_MLP not in shard.tensors:
        raise ColibriError(f"{path} is damaged. Delete it, and pull the model again")
    config = parse_json(text, TowerMetadata, path).config
    return assemble(model, config, shard.tensors, model.path, {path.name: (shard.stamp, shard.header)})


def _of_checkpoint(model: Manifest, kind: TowerKind) -> TowerManifest:
    folder = model.path
    names = {name for name in model.stamps if name.endswith(".safetensors")}
    if (folder / SHARD_INDEX).exists():  # The headers of all shards would take seconds.
        weight_map = read_json(folder / SHARD_INDEX, ShardIndex).weight_map
        names &= {file for name, file in weight_map.items() if checkpoints.is_of_tower(name, kind)}
    shards = {name: read_shard(folder / name) for name in sorted(names)}
    processor = [folder / name for name in checkpoints.PROCESSOR_FILES if (folder / name).exists()]
    documents = {path.name: read_json(path, Config) for path in (folder / "config.json", *processor)}
    stored = {name: tensor for shard in shards.values() for name, tensor in shard.tensors.items()}
    config, tensors = checkpoints.tower_in(kind, documents, stored, folder)
    files = {name: (shard.stamp, shard.header) for name, shard in shards.items()}
    files |= {path.name: (FileStamp.of(path.stat()), HeaderChecksum.of(path.read_bytes())) for path in processor}
    return assemble(model, config, tensors, folder, files)


def _names_in(folder: Path, pattern: str = "*") -> list[str]:
    with suppress(OSError):  # a folder may let us read a file, and not list it
        return [name for path in folder.glob(pattern) if (name := str(path.relative_to(folder))).isprintable()]
    return []


def _of_gguf(model: Manifest, kind: TowerKind) -> TowerManifest:
    folder = Path(model.folder)
    neighbours = _names_in(folder)
    candidates = mmproj.in_order_of_trial(neighbours)
    # A repository keeps a split model in a subfolder that is named after its quantisation.
    if not candidates and folder.name.upper() == quant_name_of(model.first_file).quant:
        folder = folder.parent
        candidates = mmproj.in_order_of_trial(_names_in(folder))
        neighbours = _names_in(folder) + _names_in(folder, "*/*")
    if not candidates and Path(model.folder, downloads.METADATA_FILE).exists():
        raise _pulled_without(downloads.read_metadata(Path(model.folder)).source)
    if not candidates:
        raise NoTowerError(f"its vision tower is a file of its own. Put the model's mmproj-*.gguf in {model.folder}")
    own = read_header(model.path)
    problems = []
    for name in candidates:
        try:
            header = read_header(folder / name)
            config, tensors = mmproj.tower_in(kind, header, own)
            if not mmproj.belongs(header, own, neighbours):
                raise NoTowerError(f"{header.path} may be another model's. If not, give the two a folder of their own")
            return assemble(model, config, tensors, folder, {name: (header.stamp, header.checksum)})
        except ColibriError as error:
            problems.append(error)
    raise problems[0]


def find_tower(model: Manifest) -> TowerManifest:
    kind = kind_of(model)
    if kind is None:
        raise NoTowerError("the model is text-only")
    if partial_copies.read_metadata(Path(model.folder)):
        raise NoTowerError("this machine has only some of its layers. Ask on one that has the whole model")
    if model.first_file:
        return _of_gguf(model, kind)
    return _of_converted(model) if converted.METADATA_FILE in model.stamps else _of_checkpoint(model, kind)
