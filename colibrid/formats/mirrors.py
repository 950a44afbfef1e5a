"""Which of a model's items another folder holds. Only checksums can tell whether it holds the right bytes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.errors import ColibriError
from colibrid.formats import converted
from colibrid.formats.blocks import Blocks, ItemLocation
from colibrid.formats.checksums import BlockChecksums, ChecksumTable
from colibrid.formats.folders import snapshot_of
from colibrid.formats.manifest import FileStamp, require_own_files
from colibrid.formats.packs import expert_name, read_frames
from colibrid.formats.safetensors import read_shard
from colibrid.formats.stages import StageBlocks

METADATA_FILE = "colibrid-mirror.json"
FORMAT_VERSION = 1


class MirrorMetadata(Versioned):
    """Of a folder that `colibrid mirror` wrote."""

    weights: str  # the fingerprint of the model
    files: list[str]
    is_packed: bool  # else the files are copies of the model's own


class FolderContents(NamedTuple):
    folder: Path
    stamps: dict[str, FileStamp]
    places: dict[int, ItemLocation]

    @property
    def shards(self) -> list[Path]:
        return [self.folder / file for file in {run.file for place in self.places.values() for run in place.runs}]


def fingerprint(checksums: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(checksums)


def read_metadata(folder: Path) -> MirrorMetadata:
    metadata = read_versioned(folder / METADATA_FILE, MirrorMetadata, FORMAT_VERSION)
    require_own_files(metadata.files, folder / METADATA_FILE)
    return metadata


def own_contents(blocks: Blocks) -> FolderContents:
    return FolderContents(Path(blocks.manifest.folder), blocks.manifest.stamps, blocks.own_places())


def _in_packs(folder: Path, metadata: MirrorMetadata, blocks: Blocks) -> FolderContents:
    items = {expert_name(expert.layer, expert.index): item for item, expert in enumerate(blocks.manifest.experts)}
    contents = FolderContents(folder, {METADATA_FILE: FileStamp.of((folder / METADATA_FILE).stat())}, {})
    for file in metadata.files:
        shard = read_shard(folder / file)
        contents.stamps[file] = shard.stamp
        frames = read_frames(shard, folder / file)
        for name in shard.tensors.keys() & items.keys():
            start = shard.tensors[name].offset
            runs = blocks.layouts[items[name]].runs
            runs = [run._replace(file=file, offset=start + run.target) for run in runs]
            contents.places[items[name]] = blocks.place(items[name], runs, frames.get(name, b""))
    return contents


def _in_copied_files(folder: Path, blocks: Blocks) -> FolderContents:
    """Some of the shards are enough."""
    places = blocks.own_places()
    stamps = {}
    for file in {run.file for place in places.values() for run in place.runs}:
        if (folder / file).exists():
            stamps[file] = FileStamp.of((folder / file).stat())
            expected = blocks.manifest.stamps[file].size
            if stamps[file].size != expected:
                raise ColibriError(f"{folder / file} has {stamps[file].size} bytes, and the model's own has {expected}")
    held = {item: place for item, place in places.items() if all(run.file in stamps for run in place.runs)}
    return FolderContents(folder, stamps, held)


def _without_head(blocks: Blocks) -> Blocks | None:
    """The model as it was before an MTP head in a GGUF of its own joined it. Its other experts keep their numbers."""
    whole = blocks.manifest
    head_files = whole.heads_beside.keys() & whole.stamps.keys()
    if not head_files:
        return None
    dense = {name: tensor for name, tensor in whole.dense.items() if tensor.file not in head_files}
    experts = [expert for expert in whole.experts if expert.layer != whole.mtp_layer]
    bare = Blocks(replace(whole, dense=dense, experts=experts, mtp_layer=None))
    table = ChecksumTable(blocks.keys(), np.frombuffer(bytes(blocks.checksums), "<u8"))
    bare.checksums = BlockChecksums(table.values_for(bare.keys()).tobytes())
    return bare


def is_mirror_of(metadata: MirrorMetadata, blocks: Blocks) -> bool:
    return any(
        each and metadata.weights == fingerprint(bytes(each.checksums)) for each in (blocks, _without_head(blocks))
    )


def _of_stage(whole: FolderContents, blocks: StageBlocks) -> FolderContents:
    """Without the dense weights, whose place is of no use to a stage that has only some of them."""
    held = {item: whole.places.get(number) for item, number in enumerate(blocks.whole_items) if item != blocks.dense}
    return whole._replace(places={item: place for item, place in held.items() if place})


def mirror_contents(folder: Path, blocks: Blocks) -> FolderContents:
    """A mirror that is older than the model's MTP head still holds the other experts."""
    if isinstance(blocks, StageBlocks):
        return _of_stage(mirror_contents(folder, blocks.whole), blocks)
    try:
        return _contents(folder, blocks)
    except ColibriError:
        if not (bare := _without_head(blocks)):
            raise
    contents = _contents(folder, bare)
    # The dense weights are one item, which now has the head's too. The items after it have other numbers now.
    return contents._replace(places={item: place for item, place in contents.places.items() if item < bare.dense})


def _contents(folder: Path, blocks: Blocks) -> FolderContents:
    checksums = bytes(blocks.checksums)
    if not blocks.checksums.is_complete:
        raise ColibriError(f"{folder} can't be compared with a model that lacks some checksums. Run `colibrid verify`")
    if not folder.is_dir():
        raise ColibriError(f"{folder} is missing")
    folder = snapshot_of(folder)
    different = ColibriError(f"{folder} holds different weights")
    if (folder / METADATA_FILE).exists() and (metadata := read_metadata(folder)).is_packed:
        if metadata.weights != fingerprint(checksums):
            raise different
        contents = _in_packs(folder, metadata, blocks)
    elif (folder / converted.METADATA_FILE).exists() and _is_whole(folder):
        # Its own headers say where things are, since one of the two may be compressed.
        other = converted.read_converted(folder)
        if other.checksums != checksums:
            raise different
        contents = own_contents(Blocks(other))
    else:
        contents = _in_copied_files(folder, blocks)
    if not blocks.manifest.experts and not contents.places:
        raise ColibriError(f"{folder} lacks some of the model's weights")
    if blocks.manifest.experts and min(contents.places, default=blocks.dense) >= blocks.dense:
        raise ColibriError(f"{folder} holds none of the model's experts")
    return contents


def _is_whole(folder: Path) -> bool:
    return all((folder / file).exists() for file in converted.read_metadata(folder).files)
