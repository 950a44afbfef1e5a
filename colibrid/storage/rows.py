"""Reading scattered rows of a table, from the first copy that gives them intact."""

import asyncio
from contextlib import suppress
from functools import partial

from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import RowLocation
from colibrid.storage import sources
from colibrid.storage.copies import Copy
from colibrid.storage.readers import Priority, Readers, ReadHandle, ReadPart
from colibrid.storage.sources import Source

_LEAST_PARTS = 8
_MOST_ROWS_IN_A_PART = 16


def _read_with_retry(copy: Copy, row: RowLocation) -> tuple[bytes, int]:
    with suppress(ColibriError):
        return copy.read_row(row)
    return copy.read_row(row)


class RowRead:
    def __init__(self, rows: list[RowLocation], readers: Readers) -> None:
        self.found: dict[RowLocation, tuple[bytes, int]] = {}  # each row, and the bytes that were read for it
        self.errors: list[Exception] = []  # one for each source that failed
        self._rows = rows
        self._readers = readers

    @property
    def missing(self) -> list[RowLocation]:
        return [row for row in dict.fromkeys(self._rows) if row not in self.found]

    def _work(self, copy: Copy, rows: list[RowLocation], failures: dict[RowLocation, Exception]) -> None:
        for row in rows:
            try:
                self.found[row] = _read_with_retry(copy, row)
            except Exception as error:
                failures[row] = error

    async def try_source(self, source: Source, may_give_up: bool) -> None:
        """Read the missing rows that this source has. If it hangs, and we may give up, they stay missing."""
        rows = [row for row in self.missing if source.has_item(row.item)]
        copy = source.copy
        if not (rows and copy):
            return
        count = max(min(_LEAST_PARTS, len(rows)), len(rows) // _MOST_ROWS_IN_A_PART)
        failures: dict[RowLocation, Exception] = {}
        handle = ReadHandle()
        works = (partial(self._work, copy, rows[first::count], failures) for first in range(count))
        # They count as no bytes, since such small reads say nothing of how fast the drive reads experts.
        ended = self._readers.submit([ReadPart(source.drive, handle, 0, work) for work in works])
        while not ended.done():
            await asyncio.wait([ended], timeout=sources.STALL_SECONDS / 4)
            if not ended.done() and may_give_up and source.drop_if_stalled():
                self._readers.change([handle], Priority.CANCELLED)
                return
        source.bytes_read += sum(self.found[row][1] for row in rows if row in self.found)
        if failures:
            row, error = failures.popitem()
            self.errors.append(error)
            source.drop(sources.explain_read(error), copy.blocks_around(row)[0])
