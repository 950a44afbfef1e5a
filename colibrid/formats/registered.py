"""A registered model's blocks, for a process that reads its files beside the daemon."""

from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.folders import read_manifest
from colibrid.formats.towers.finding import find_tower
from colibrid.formats.towers.manifest import TowerManifest
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

_CHECKSUM_PART_BYTES = protocol.MAX_REQUEST_BYTES // 2


def blocks_of(details: protocol.Details, may_be_partial: bool = False, tower: bool = False) -> Blocks:
    """With the checksums that the daemon has so far."""
    manifest = read_manifest(Path(details.info.path), details.indexer, may_be_partial)
    if tower:
        manifest = find_tower(manifest)
    if manifest.identity != details.identity:
        raise ColibriError(f"the files in {manifest.folder} are changing. Try again")
    return Blocks(manifest, BlockChecksums(details.checksums) if details.checksums else None)


def send_checksums(connection: Connection, name: str, blocks: Blocks, accept: bool = False) -> None:
    values = bytes(blocks.checksums)
    for start in range(0, len(values), _CHECKSUM_PART_BYTES):
        part = values[start : start + _CHECKSUM_PART_BYTES]
        is_tower = isinstance(blocks.manifest, TowerManifest)
        request = protocol.SetChecksums(name, blocks.manifest.identity, start, part, accept, is_tower)
        connection.ask(request, protocol.Done)
