"""The checksums of a GGUF's blocks, taken while it downloads, when its bytes are still in the page cache."""

from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.formats.blocks import Blocks, ChecksumBlock
from colibrid.formats.checksums import UNRECORDED, ChecksumTable, read_table, write_table
from colibrid.formats.manifest import Manifest


class DownloadChecksums:
    def __init__(self, manifest: Manifest, path: Path) -> None:
        """`path` may hold the checksums of the files that an earlier try finished."""
        blocks = Blocks(manifest)
        self._path = path
        self._keys = blocks.keys()
        self._values = np.full(len(self._keys), UNRECORDED, "<u8")
        with suppress(ColibriError):
            self._values = read_table(path).values_for(self._keys)
        every = (block for item, place in blocks.own_places().items() for block in blocks.at(item, place))
        self._waiting: defaultdict[str, deque[ChecksumBlock]] = defaultdict(deque)
        for block in sorted(every, key=lambda block: block.offset + block.nbytes):
            self._waiting[block.file].append(block)

    def catch_up(self, path: Path) -> None:
        """Checksum every block that has now been downloaded whole."""
        waiting = self._waiting[path.name]
        size = path.stat().st_size
        with path.open("rb") as file:
            while waiting and waiting[0].offset + waiting[0].nbytes <= size:
                block = waiting.popleft()
                file.seek(block.offset)
                self._values[block.number] = checksum(file.read(block.nbytes))

    def finish(self, path: Path) -> None:
        """Save the checksums. Call it once the file has matched the hub's SHA-256."""
        self.catch_up(path)
        write_table(self._path, ChecksumTable(self._keys, self._values))
