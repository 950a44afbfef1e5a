"""The checksums of a GGUF's blocks, taken while it downloads, when its bytes are still in the page cache."""

from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import Blocks, ChecksumBlock
from colibrid.formats.checksums import UNRECORDED, ChecksumTable, checksum, read_table, write_table
from colibrid.formats.manifest import Manifest


class DownloadChecksums:
    def __init__(self, manifest: Manifest, path: Path) -> None:
        """`path` may hold those of the files that an earlier try finished."""
        blocks, self._path = Blocks(manifest), path
        self._keys = blocks.keys()
        self._values = np.full(len(self._keys), UNRECORDED, "<u8")
        with suppress(ColibriError):
            self._values = read_table(path).values_for(self._keys)
        every = (block for item, place in blocks.own_places().items() for block in blocks.at(item, place))
        self._waiting: defaultdict[str, deque[ChecksumBlock]] = defaultdict(deque)
        for block in sorted(every, key=lambda block: block.offset + block.nbytes):
            self._waiting[block.file].append(block)

    def catch_up(self, path: Path) -> None:
        """Take in every block that the file now holds whole."""
        waiting, size = self._waiting[path.name], path.stat().st_size
        while waiting and waiting[0].offset + waiting[0].nbytes <= size:
            block = waiting.popleft()
            with path.open("rb") as file:
                file.seek(block.offset)
                self._values[block.number] = checksum(file.read(block.nbytes))

    def finish(self, path: Path) -> None:
        """For a file that has proved to be the one that the hub described."""
        self.catch_up(path)
        write_table(self._path, ChecksumTable(self._keys, self._values))
