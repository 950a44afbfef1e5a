"""A model's blocks on their way between machines: as they are stored, each with its checksum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import zstandard

from colibrid.common.hashing import checksum
from colibrid.common.sizes import MIB
from colibrid.formats.blocks import Blocks
from colibrid.formats.stages import StageBlocks

BATCH_BYTES = 16 * MIB


class Extent(NamedTuple):
    file: int  # the checksum of its header, since its name may differ between machines
    offset: int
    stored_bytes: int  # fewer than `nbytes` for a zstd frame
    nbytes: int
    checksum: int

    def matches(self, stored: bytes) -> bool:
        if self.stored_bytes < self.nbytes:
            try:
                stored = zstandard.ZstdDecompressor().stream_reader(stored).read(self.nbytes)
            except zstandard.ZstdError:
                return False
        return checksum(stored) == self.checksum


def extents_of(whole: Blocks, layers: range) -> list[Extent]:
    """In the order in which they lie."""
    stage = StageBlocks(whole, layers)
    headers = whole.manifest.headers
    return sorted(
        Extent(headers[block.file].value, block.offset, block.stored_bytes, block.nbytes, stage.checksums[block.number])
        for item, place in stage.own_places().items()
        for block in stage.at(item, place)
    )


def batches(extents: list[Extent]) -> Iterator[list[Extent]]:
    batch: list[Extent] = []
    nbytes = 0
    for extent in extents:
        batch.append(extent)
        nbytes += extent.stored_bytes
        if nbytes >= BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def read_extents(extents: list[Extent], read: Callable[[int, int, int], bytes]) -> list[bytes]:
    """`read` takes a file, an offset and a size. It is called once for extents that touch or overlap."""
    runs: list[list[Extent]] = []
    for extent in extents:
        last = runs[-1][-1] if runs else None
        if last and last.file == extent.file and extent.offset <= last.offset + last.stored_bytes:
            runs[-1].append(extent)
        else:
            runs.append([extent])
    parts = []
    for run in runs:
        start = run[0].offset
        data = read(run[0].file, start, max(each.offset + each.stored_bytes for each in run) - start)
        parts += [data[each.offset - start : each.offset - start + each.stored_bytes] for each in run]
    return parts
