"""`verify`: reading all of a model, to find what is damaged or to take it as it is now."""

from pathlib import Path

import msgspec

from colibrid.common.documents import read_json
from colibrid.common.errors import ColibriError
from colibrid.convert.scanning import find_faults, read_all
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import UNRECORDED, BlockChecksums
from colibrid.formats.manifest import DOCUMENTS
from colibrid.formats.mirrors import mirror_contents, own_contents
from colibrid.ipc.protocol import Fault
from colibrid.storage.copies import Copy


def _malformed_documents(folder: Path) -> list[Fault]:
    """Find broken JSON. A file that was damaged before it had a checksum must not be given one now."""
    faults = []
    for path in [folder / name for name in DOCUMENTS if name.endswith(".json") and (folder / name).exists()]:
        try:
            read_json(path, msgspec.Raw)
        except ColibriError as error:
            faults.append(Fault(str(path), str(error)))
    return faults


def own_faults(blocks: Blocks) -> list[Fault]:
    """Check the model's own files. Blocks that had no checksum get one."""
    documents = [] if blocks.manifest.first_file else _malformed_documents(blocks.manifest.path)
    return documents + find_faults(Copy(own_contents(blocks), blocks))


def mirror_faults(folder: Path, blocks: Blocks) -> list[Fault]:
    try:
        return find_faults(Copy(mirror_contents(folder, blocks), blocks))
    except ColibriError as error:
        return [Fault(str(folder), str(error))]


def read_anew(blocks: Blocks) -> list[str]:
    """Replace all its checksums. Returns the files that no longer match the old ones."""
    old = blocks.checksums
    blocks.checksums = BlockChecksums(bytes(blocks.checksum_bytes))
    copy = Copy(own_contents(blocks), blocks)
    read_all(copy)
    changed = {
        str(copy.contents.folder / block.file)
        for item in copy.contents.places
        for block in copy.blocks_of(item)
        if block.number < blocks.own_count and old[block.number] not in (UNRECORDED, blocks.checksums[block.number])
    }
    return sorted(changed)
