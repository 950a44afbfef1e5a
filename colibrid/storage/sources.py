"""A folder that the daemon reads a model from: dropped when it fails or lags, and taken back when it recovers."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.common.os_errors import explain
from colibrid.formats.blocks import ChecksumBlock
from colibrid.formats.manifest import are_current
from colibrid.ipc import protocol
from colibrid.storage.copies import Copy
from colibrid.storage.readers import DriveQueue, Readers, ReadHandle, ReadPart

log = logging.getLogger(__name__)

STALL_SECONDS = 2.0
OPEN_SECONDS = 30
# A copy is slow when SLOW_PARTS parts in a row each take over SLOW_PART_SECONDS, which a busy CPU would not explain,
# while its throughput is under SLOW_SHARE of another copy's.
SLOW_PARTS = 3
SLOW_PART_SECONDS = 0.05
SLOW_SHARE = 1 / 20
FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 8.0


def explain_read(error: Exception) -> str:
    if isinstance(error, ColibriError | OSError):
        return explain(error)
    log.error("a read failed", exc_info=error)
    return f"a read failed: {error!r}"


class Source:
    def __init__(self, folder: Path, open_copy: Callable[[], Copy], readers: Readers) -> None:
        """`open_copy` is called off the event loop, and again whenever the folder's files have changed."""
        self.folder = folder
        self.drive = DriveQueue()
        self.copy: Copy | None = None
        self.problem: str | None = None  # while it is dropped
        self.bytes_read = 0
        self._open_copy = open_copy
        self._readers = readers
        self._slow_parts = 0
        self._is_closed = False
        self._checking: asyncio.Task[None] | None = None
        self._recovery: asyncio.Task[None] | None = None

    def has_item(self, item: int) -> bool:
        return self.copy is not None and item in self.copy.contents.places

    def status(self) -> protocol.Drive:
        return protocol.Drive(
            path=str(self.folder),
            bytes_read=self.bytes_read,
            healthy=self.problem is None,
            problem=self.problem,
            bytes_per_second=int(self.drive.throughput.rate),
            direct=self.copy is None or self.copy.is_direct,
        )

    def use(self, copy: Copy) -> None:
        self.copy = copy
        self.drive.device = next(iter(copy.contents.stamps.values())).device

    async def check(self) -> None:
        """Open a mirror, or see that it is still there. If that takes long, the model starts without it."""
        if self.problem is None and (self._checking is None or self._checking.done()):
            self._checking = asyncio.create_task(self._check())
            await asyncio.wait([self._checking], timeout=STALL_SECONDS)

    async def _check(self) -> None:
        part = ReadPart(self.drive, ReadHandle(), 0, self._reopen)
        ended, _ = await asyncio.wait([self._readers.submit([part])], timeout=OPEN_SECONDS)
        if part.error or not ended:
            self.drop(explain_read(part.error) if part.error else f"{self.folder} has not opened in {OPEN_SECONDS} s")

    def _reopen(self) -> Copy:
        if self.copy is None or not are_current(self.copy.contents.folder, self.copy.contents.stamps):
            copy = self._open_copy()
            copy.read_sample()
            self.use(copy)
        assert self.copy
        return self.copy

    def drop_if_stalled(self) -> bool:
        is_stalled = self._readers.longest_wait(self.drive) >= STALL_SECONDS
        if is_stalled:
            self.drop(f"{self.folder} has not answered in {STALL_SECONDS:g} s")
        return is_stalled

    def drop_if_slow(self, part: ReadPart, best_rate: float) -> None:
        rate = self.drive.throughput.rate
        is_slow = part.seconds > SLOW_PART_SECONDS and rate < SLOW_SHARE * best_rate
        self._slow_parts = self._slow_parts + 1 if is_slow else 0
        if self._slow_parts >= SLOW_PARTS:
            reason = f"{self.folder} is slow: {rate / 1e6:.1f} MB/s, where another copy gives {best_rate / 1e6:.0f}"
            self.drop(reason, least_rate=2 * SLOW_SHARE * best_rate)

    def drop(self, reason: str, failed: ChecksumBlock | None = None, least_rate: float = 0) -> None:
        if self.problem is None and not self._is_closed:
            log.warning("dropped a copy until it recovers: %s", reason)
            self.problem = reason
            self._recovery = asyncio.create_task(self._recover(failed, least_rate))

    async def _recover(self, failed: ChecksumBlock | None, least_rate: float) -> None:
        """Retry with backoff, until the block that failed is read correctly and quickly enough."""
        sampled_bytes: list[int] = []

        def sample() -> None:
            copy = self._reopen()
            item = failed.item if failed and self.has_item(failed.item) else min(copy.contents.places)
            blocks = copy.blocks_of(item)
            block = next((each for each in blocks if failed and each.number == failed.number), blocks[0])
            sampled_bytes[:] = [len(copy.read_alone(block))]

        for attempt in itertools.count():
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2 ** min(attempt, 10), LONGEST_RETRY_SECONDS))
            if self._readers.longest_wait(self.drive) < STALL_SECONDS:
                part = ReadPart(self.drive, ReadHandle(), 0, sample)
                await asyncio.wait([self._readers.submit([part])])
                is_quick = part.seconds < SLOW_PART_SECONDS / 10 or least_rate * part.seconds <= sum(sampled_bytes)
                if is_quick and not part.error:
                    break
        log.info("%s has recovered, and is read again", self.folder)
        self.problem = None
        self._slow_parts = 0

    def close(self) -> None:
        self._is_closed = True
        if self._recovery:
            self._recovery.cancel()
