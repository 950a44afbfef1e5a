"""Reading scattered rows of a table, from the first copy that gives them intact."""

import asyncio
from collections.abc import Callable
from functools import partial

from colibrid.formats.blocks import RowLocation
from colibrid.storage import sources
from colibrid.storage.copies import Copy
from colibrid.storage.readers import QUEUE_DEPTH, Priority, Readers, ReadHandle, ReadPart
from colibrid.storage.sources import Source

_MOST_ROWS_IN_A_PART = 16


class RowRead:
    def __init__(self, rows: list[RowLocation], readers: Readers, is_freed: Callable[[], bool]) -> None:
        self.found: dict[RowLocation, tuple[bytes, int]] = {}  # each row, and the bytes that were read for it
        self.errors: list[Exception] = []
        self._rows = rows
        self._readers = readers
        self._is_freed = is_freed

    @property
    def missing(self) -> list[RowLocation]:
        return [row for row in dict.fromkeys(self._rows) if row not in self.found]

    def _work(self, copy: Copy, rows: list[RowLocation]) -> None:
        for row in rows:
            self.found[row] = copy.read_row(row, self._is_freed)

    async def try_source(self, source: Source, may_give_up: bool) -> None:
        """Read the missing rows that this source has. If it hangs, and we may give up, they stay missing."""
        rows = [row for row in self.missing if source.has_item(row.item)]
        if not (rows and source.copy):
            return
        count = max(min(QUEUE_DEPTH, len(rows)), len(rows) // _MOST_ROWS_IN_A_PART)
        handle = ReadHandle()
        # They count as no bytes, since such small reads say nothing of how fast the drive reads experts.
        parts = [
            ReadPart(source.drive, handle, 0, partial(self._work, source.copy, rows[n::count])) for n in range(count)
        ]
        ended = self._readers.submit(parts)
        while not ended.done():
            await asyncio.wait([ended], timeout=sources.STALL_SECONDS / 4)
            if not ended.done() and may_give_up and source.drop_if_stalled():
                self._readers.change(handle, Priority.CANCELLED)
                return
        source.bytes_read += sum(self.found[row][1] for row in rows if row in self.found)
        if error := next((part.error for part in parts if part.error), None):
            self.errors.append(error)
            source.drop(sources.explain_read(error))
