"""The reads of one model that are in flight, and how their ends reach the event loop.

The thread that ends an intact read publishes it, so no client waits for the loop. The loop only keeps the books, and
is woken for many reads at once.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from colibrid.formats.blocks import ChecksumBlock
from colibrid.storage import sources
from colibrid.storage.readers import Priority, Readers, ReadHandle, ReadPart
from colibrid.storage.sources import Source

Prepare = Callable[[int, int], object]  # called with the offset and size of each range before it is written


class AbandonedError(Exception):
    """A read was cancelled, or gave up on a drive that hangs. Its memory may be written until `ended` is done."""

    def __init__(self, ended: asyncio.Future[None]) -> None:
        self.ended = ended


class Share(NamedTuple):
    """The blocks of a read that one part takes from one source."""

    source: Source
    blocks: list[ChecksumBlock] | None  # None for all of them
    stored_bytes: int
    part: ReadPart


@dataclass(eq=False, slots=True)
class Read:
    item: int
    memory: memoryview
    handle: ReadHandle
    prepare: Prepare | None = None
    address: int = 0  # of `memory`, if it needs no preparing
    publish: Callable[[], None] | None = None  # called on any thread, as soon as all its bytes are intact
    announce: Callable[[], None] = lambda: None  # called after that, with no lock held, as it may lose the core
    on_end: Callable[["Read"], None] = lambda _: None  # called on the event loop
    error: Exception | None = None
    shares: list[Share] = field(default_factory=list)
    parts_left: int = 0


class ReadsInFlight:
    def __init__(
        self, readers: Readers, on_end: Callable[[Read], None], should_abandon: Callable[[Read], bool]
    ) -> None:
        """`on_end` is called on the loop for each read whose parts have ended, or that is abandoned."""
        self._readers = readers
        self._on_end = on_end
        self._should_abandon = should_abandon
        self._lock = threading.Lock()
        self._running: dict[Read, None] = {}
        self._ended: list[Read] = []
        self._is_loop_woken = False
        self._watchdog: asyncio.TimerHandle | None = None

    def start(self, reads: list[Read]) -> None:
        if not self._watchdog:
            self._loop = asyncio.get_running_loop()
            self._watchdog = self._loop.call_later(sources.STALL_SECONDS / 4, self._watch)
        parts = []
        for read in reads:
            read.parts_left = len(read.shares)
            on_end = partial(self._end_part, read)
            for share in read.shares:
                share.part.on_end = on_end
                parts.append(share.part)
        with self._lock:
            self._running |= dict.fromkeys(reads)
        self._readers.start(parts)

    def _end_part(self, read: Read) -> None:
        with self._lock:
            read.parts_left -= 1
            if read.parts_left:
                return
            if isinstance(read.error, AbandonedError):
                self._call_on_loop(partial(read.error.ended.set_result, None))
                return
            del self._running[read]
            self._ended.append(read)
            is_published = False
            if read.publish and all(share.part.started and not share.part.error for share in read.shares):
                read.publish()
                is_published = True
            # Most reads can wait for the loop's next request. It must hear before the drive runs out of work, though.
            is_urgent = not is_published or len(self._ended) >= 2 * len(self._running)
            if is_urgent and not self._is_loop_woken:
                self._is_loop_woken = True
                self._call_on_loop(self.collect)
        if is_published:
            read.announce()

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the daemon is stopping
            self._loop.call_soon_threadsafe(callback)

    def collect(self) -> None:
        """Hand over the reads that have ended."""
        with self._lock:
            ended = self._ended
            self._ended = []
            self._is_loop_woken = False
        for read in ended:
            if not all(share.part.started for share in read.shares):
                read.error = AbandonedError(self._loop.create_future())
                read.error.ended.set_result(None)
            self._on_end(read)

    def _watch(self) -> None:
        with self._lock:
            running = list(self._running)
        self._watchdog = self._loop.call_later(sources.STALL_SECONDS / 4, self._watch) if running else None
        self.collect()
        for read in filter(self._should_abandon, running):
            with self._lock:
                if read not in self._running:
                    continue
                del self._running[read]
                read.error = AbandonedError(self._loop.create_future())
            self._readers.change([read.handle], Priority.CANCELLED)
            self._on_end(read)
