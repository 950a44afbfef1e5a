"""The last step of `pull`: the model's vision tower, as it was released, from the very commit that the model came from.

It is a step of its own, so that a model that was pulled without one needs no new conversion.
"""

import functools
import os
from pathlib import Path

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.durable import sync_folder
from colibrid.common.terminal import progress_bar
from colibrid.convert.checkpoint_files import Files, Folder, read_document, read_header, read_tensor
from colibrid.convert.storage import locked, require_space
from colibrid.formats import converted, downloads
from colibrid.formats.checkpoint import SHARD_INDEX, ShardIndex
from colibrid.formats.config_values import Config
from colibrid.formats.gguf import header as gguf
from colibrid.formats.manifest import FileStamp, Manifest, Tensor, require_plain_names
from colibrid.formats.safetensors import Entry, encode_header
from colibrid.formats.towers import checkpoints, mmproj
from colibrid.formats.towers.finding import FORMAT_VERSION, METADATA_KEY, TowerMetadata, kind_of
from colibrid.formats.towers.manifest import PULLED_MMPROJ, PULLED_TOWER, UNFINISHED, NoTowerError
from colibrid.hub.files import HubFiles
from colibrid.ipc.protocol import PAGE_BYTES, TowerKind

_TITLE = "Fetching the vision tower"


def _tensors_of(files: Files, kind: TowerKind) -> dict[str, Tensor]:
    names = [name for name in files.names if name.endswith(".safetensors") and "/" not in name and name[0] != "."]
    if SHARD_INDEX in files.names:
        origin = Path(files.name, SHARD_INDEX)
        weight_map = parse_json(read_document(files, SHARD_INDEX), ShardIndex, origin).weight_map
        names = sorted({file for name, file in weight_map.items() if checkpoints.is_of_tower(name, kind)})
        require_plain_names(names, origin)
    return {name: tensor for file in names for name, tensor in read_header(files, file).tensors.items()}


def _copy_tensors(files: Files, kind: TowerKind, path: Path) -> None:
    """It goes on after the last whole tensor that `path` has."""
    names = ["config.json", *(name for name in checkpoints.PROCESSOR_FILES if name in files.names)]
    documents = {name: parse_json(read_document(files, name), Config, Path(files.name, name)) for name in names}
    config, tensors = checkpoints.tower_in(kind, documents, _tensors_of(files, kind), files.name)
    entries = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].encoding != "f32"):  # so that all are aligned
        entries[name] = Entry(tensor.encoding.upper(), tensor.shape, (end, end + tensor.nbytes))
        end += tensor.nbytes
    metadata = msgspec.json.encode(TowerMetadata(FORMAT_VERSION, config)).decode()
    header = encode_header(entries, {METADATA_KEY: metadata}, PAGE_BYTES)
    path.touch()
    require_space(path.parent, len(header) + end - path.stat().st_size, "the vision tower", "do without images")
    with path.open("r+b") as copy, progress_bar(_TITLE, end) as advance:
        done = path.stat().st_size - len(header) if copy.read(len(header)) == header else 0
        copy.seek(0)
        copy.write(header)
        for name, entry in entries.items():
            start, stop = entry.data_offsets
            if stop > done:
                copy.seek(len(header) + start)
                copy.write(read_tensor(files, tensors[name]))
            advance(stop - start)
        copy.truncate(len(header) + end)
        copy.flush()
        os.fsync(copy.fileno())


def _download_mmproj(hub: HubFiles, kind: TowerKind, model: Path, path: Path) -> None:
    own = gguf.read_header(model)
    problem = NoTowerError(f"{hub.name} has no mmproj file, which would be its vision tower")
    for file in mmproj.in_order_of_trial(hub.names):
        size = hub.size_of(file)
        try:
            header = gguf.parse_header(
                functools.partial(hub.first_bytes, file), FileStamp(0, 0, size, 0), Path(hub.name, file)
            )
            mmproj.tower_in(kind, header, own)
        except NoTowerError as error:
            problem = error
            continue
        if mmproj.belongs(header, own, hub.names):
            path.touch()
            require_space(path.parent, size - path.stat().st_size, "the vision tower", "do without images")
            with progress_bar(_TITLE, size - path.stat().st_size) as advance:
                return hub.resume(file, path, advance)
    raise problem


def pull_tower(model: Manifest) -> bool:
    """For a model that `pull` wrote. False if it has its tower already, or is of a family that has none."""
    folder = Path(model.folder)
    path = folder / (PULLED_MMPROJ if model.first_file else PULLED_TOWER)
    unfinished = path.with_name(path.name + UNFINISHED)
    kind = kind_of(model)
    if kind is None or path.exists():
        return False
    with locked(folder, "pull"):
        if model.first_file:
            listed = downloads.read_metadata(folder)
            _download_mmproj(HubFiles(listed.source.partition(":")[0], listed.revision), kind, model.path, unfinished)
        else:
            metadata = converted.read_metadata(folder)
            is_local = Path(metadata.source).is_absolute()
            files = Folder(Path(metadata.source)) if is_local else HubFiles(metadata.source, metadata.revision)
            _copy_tensors(files, kind, unfinished)
        unfinished.replace(path)
        sync_folder(folder)
    return True
