"""Which of a model's items another folder holds. Only checksums can tell whether it holds the right bytes."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.errors import ColibriError
from colibrid.formats import converted
from colibrid.formats.blocks import Blocks, Place
from colibrid.formats.folders import snapshot_of
from colibrid.formats.manifest import Stamp, require_own_files
from colibrid.formats.packs import expert_name, read_frames
from colibrid.formats.safetensors import read_shard

LABEL_FILE = "colibrid-mirror.json"
FORMAT_VERSION = 1


class Label(Versioned):
    """Of a folder that `colibrid mirror` wrote."""

    weights: str  # the fingerprint of the model
    files: list[str]
    is_packed: bool  # else the files are copies of the model's own


class Holding(NamedTuple):
    folder: Path
    stamps: dict[str, Stamp]
    places: dict[int, Place]

    @property
    def shards(self) -> list[Path]:
        return [self.folder / file for file in {run.file for place in self.places.values() for run in place.runs}]


def fingerprint(checksums: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(checksums)


def read_label(folder: Path) -> Label:
    label = read_versioned(folder / LABEL_FILE, Label, FORMAT_VERSION)
    require_own_files(label.files, folder / LABEL_FILE)
    return label


def own_holding(blocks: Blocks) -> Holding:
    return Holding(Path(blocks.manifest.folder), blocks.manifest.stamps, blocks.own_places())


def _in_packs(folder: Path, label: Label, blocks: Blocks) -> Holding:
    items = {expert_name(expert.layer, expert.index): item for item, expert in enumerate(blocks.manifest.experts)}
    holding = Holding(folder, {LABEL_FILE: Stamp.of((folder / LABEL_FILE).stat())}, {})
    for file in label.files:
        shard = read_shard(folder / file)
        holding.stamps[file], frames = shard.stamp, read_frames(shard, folder / file)
        for name in shard.tensors.keys() & items.keys():
            start, runs = shard.tensors[name].offset, blocks.layouts[items[name]].runs
            runs = [run._replace(file=file, offset=start + run.target) for run in runs]
            holding.places[items[name]] = blocks.place(items[name], runs, frames.get(name, b""))
    return holding


def _in_copied_files(folder: Path, blocks: Blocks) -> Holding:
    """Some of the shards are enough."""
    places, stamps = blocks.own_places(), {}
    for file in {run.file for place in places.values() for run in place.runs}:
        if (folder / file).exists():
            stamps[file], expected = Stamp.of((folder / file).stat()), blocks.manifest.stamps[file].size
            if stamps[file].size != expected:
                raise ColibriError(f"{folder / file} has {stamps[file].size} bytes, and the model's own has {expected}")
    held = {item: place for item, place in places.items() if all(run.file in stamps for run in place.runs)}
    return Holding(folder, stamps, held)


def mirror_holding(folder: Path, blocks: Blocks) -> Holding:
    checksums = bytes(blocks.checksums)
    if not blocks.checksums.is_complete:
        raise ColibriError(f"{folder} can't be compared with a model that lacks some checksums. Run `colibrid verify`")
    if not folder.is_dir():
        raise ColibriError(f"{folder} is missing")
    folder, different = snapshot_of(folder), ColibriError(f"{folder} holds different weights")
    if (folder / LABEL_FILE).exists() and (label := read_label(folder)).is_packed:
        if label.weights != fingerprint(checksums):
            raise different
        holding = _in_packs(folder, label, blocks)
    elif (folder / converted.LABEL_FILE).exists() and _is_whole(folder):
        # Its own headers say where things are, since one of the two may be compressed.
        if (other := converted.read_converted(folder)).checksums != checksums:
            raise different
        holding = own_holding(Blocks(other))
    else:
        holding = _in_copied_files(folder, blocks)
    if not holding.places.keys() - {blocks.dense}:
        raise ColibriError(f"{folder} holds none of the model's experts")
    return holding


def _is_whole(folder: Path) -> bool:
    return all((folder / file).exists() for file in converted.read_label(folder).files)
