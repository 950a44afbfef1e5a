"""The checksums of a GGUF's blocks, taken while it downloads, when its bytes are still in the page cache."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.formats.blocks import Blocks, ChecksumBlock, ItemLocation
from colibrid.formats.checksums import UNRECORDED, ChecksumTable, read_table, write_table
from colibrid.formats.manifest import Manifest


def _end_of(place: ItemLocation) -> int:
    return place.runs[-1].offset + place.runs[-1].nbytes


class DownloadChecksums:
    def __init__(self, manifest: Manifest, path: Path) -> None:
        """`path` may hold the checksums of the files that an earlier try finished."""
        blocks = Blocks(manifest)
        self._path = path
        self._keys = blocks.keys()
        self._values = np.full(len(self._keys), UNRECORDED, "<u8")
        with suppress(ColibriError):
            self._values = read_table(path).values_for(self._keys)
        self._blocks = blocks
        self._places = blocks.own_places()
        self._waiting: defaultdict[str, deque[ChecksumBlock]] = defaultdict(deque)
        every = (block for item in range(blocks.dense + 1) for block in blocks.at(item, self._places[item]))
        for block in sorted(every, key=lambda block: block.offset + block.nbytes):
            self._waiting[block.file].append(block)
        # A table has millions of blocks, so each of its segments is cut into them only when it has arrived.
        self._waiting_segments: defaultdict[str, deque[int]] = defaultdict(deque)
        for item in range(blocks.dense + 1, len(blocks.layouts)):
            self._waiting_segments[self._places[item].runs[0].file].append(item)

    def _arrived(self, file: str, size: int) -> Iterator[ChecksumBlock]:
        waiting = self._waiting[file]
        while waiting and waiting[0].offset + waiting[0].nbytes <= size:
            yield waiting.popleft()
        segments = self._waiting_segments[file]
        while segments and _end_of(self._places[segments[0]]) <= size:
            item = segments.popleft()
            yield from self._blocks.at(item, self._places[item])

    def catch_up(self, path: Path) -> None:
        """Checksum every block that has now been downloaded whole."""
        with path.open("rb") as file:
            for block in self._arrived(path.name, path.stat().st_size):
                file.seek(block.offset)
                self._values[block.number] = checksum(file.read(block.nbytes))

    def finish(self, path: Path) -> None:
        """Save the checksums. Call it once the file has matched the hub's SHA-256."""
        self.catch_up(path)
        write_table(self._path, ChecksumTable(self._keys, self._values))
