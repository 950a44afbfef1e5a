"""The I/O threads. They keep each drive's queue full, and serve misses before prefetches.

A thread that finishes one part starts the next itself, so no drive waits for the event loop. Small parts share a
thread, which hands them to the kernel together. Any other part has a thread to itself.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from colibrid.common.machine import default_threads
from colibrid.common.sizes import MIB
from colibrid.policy.striping import Throughput
from colibrid.storage.direct import DirectRead, DirectReader

log = logging.getLogger(__name__)

MAX_THREADS = 64
QUEUE_DEPTH = 16  # parts in flight on one drive
QUEUE_BYTES = 64 * MIB
# Parts that nobody waits for start only on a nearly idle device, so that a demand read finds little ahead of it.
BACKGROUND_QUEUE_DEPTH = 8
BACKGROUND_BYTES = 8 * MIB
# One core checks over 10 GB/s. More threads shorten a layer's wait only where cores are to spare.
_CORES_FOR_A_CHECKER = 4


class Priority(IntEnum):
    """A lower number goes first."""

    CANCELLED = 0
    DEMAND = 1
    PREFETCH = 2
    WARM_UP = 3


@dataclass(slots=True)
class ReadHandle:
    """Shared by all the parts of one read. Through it, the read's priority is changed, or the read is cancelled."""

    priority: Priority = Priority.DEMAND
    may_stripe: bool = True
    bytes_read: int = 0


@dataclass(eq=False)
class DriveQueue:
    """The reads in flight from one folder. Several folders may be on one device."""

    device: int = -1
    throughput: Throughput = field(default_factory=Throughput)
    running: list["ReadPart"] = field(default_factory=list)
    running_bytes: int = 0
    counted_until: float = 0.0  # its busy time up to here is counted in `throughput`


@dataclass(eq=False, slots=True)
class ReadPart:
    """The piece of a read that one thread does."""

    drive: DriveQueue
    handle: ReadHandle
    nbytes: int
    work: Callable[[], object]
    direct: DirectRead | None = None  # the same work, in the form that can share a thread
    started: float = 0.0  # stays 0 if it is cancelled first
    seconds: float = 0.0
    is_reported: bool = False  # This can lag long behind its end, if starting the next part hangs.
    error: Exception | None = None
    on_end: Callable[[], None] = lambda: None  # called on any thread, once the part won't touch memory again


def _priority_of(part: ReadPart) -> int:
    return part.handle.priority


class Readers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[ReadPart] = []
        self._busy_drives: dict[DriveQueue, None] = {}
        self._handed_over: queue.SimpleQueue[list[ReadPart]] = queue.SimpleQueue()
        self._threads = self._busy_threads = 0
        self._checkers = max(1, default_threads() // _CORES_FOR_A_CHECKER)
        self._idle_direct_readers: list[DirectReader] = []
        self._has_aio = True
        self._add_thread()

    def start(self, parts: list[ReadPart]) -> None:
        with self._lock:
            self._waiting += parts
            self._hand_over(self._admit())

    def submit(self, parts: list[ReadPart]) -> asyncio.Future[None]:
        """The future is done when no part will touch memory again, whether or not they succeeded.

        Wait for it with `asyncio.wait`, which doesn't cancel it.
        """
        loop = asyncio.get_running_loop()
        left = iter(reversed(range(len(parts))))
        ended: asyncio.Future[None] = loop.create_future()

        def count_down() -> None:
            if not next(left):
                with suppress(RuntimeError):  # the daemon is stopping
                    loop.call_soon_threadsafe(ended.set_result, None)

        for part in parts:
            part.on_end = count_down
        self.start(parts)
        return ended

    def change(self, handles: list[ReadHandle], priority: Priority) -> None:
        """Change these reads' priority. Cancelling is final, and doesn't stop parts that have started."""
        with self._lock:
            for handle in handles:
                if handle.priority != Priority.CANCELLED:
                    handle.priority = priority
            cancelled = [part for part in self._waiting if part.handle.priority == Priority.CANCELLED]
            if cancelled:
                self._waiting = [part for part in self._waiting if part not in cancelled]
            self._hand_over(self._admit())
        for part in cancelled:
            part.on_end()

    def backlog_bytes(self, drive: DriveQueue, priority: Priority) -> int:
        """What a new part would wait for."""
        with self._lock:
            ahead = [part for part in self._waiting if part.drive is drive and part.handle.priority <= priority]
            return drive.running_bytes + sum(part.nbytes for part in ahead)

    def longest_wait(self, drive: DriveQueue) -> float:
        with self._lock:
            return time.monotonic() - drive.running[0].started if drive.running else 0.0

    def _has_room(self, drive: DriveQueue, priority: Priority) -> bool:
        if priority <= Priority.DEMAND:
            return len(drive.running) < QUEUE_DEPTH and drive.running_bytes < QUEUE_BYTES
        count = nbytes = 0
        for other in self._busy_drives:
            if other.device == drive.device:
                count += len(other.running)
                nbytes += other.running_bytes
        is_nearly_idle = nbytes < BACKGROUND_BYTES or count == 1  # With one at a time, it would rest between them.
        return is_nearly_idle and count < min(QUEUE_DEPTH, BACKGROUND_QUEUE_DEPTH)

    def _admit(self) -> list[ReadPart]:
        """Take the waiting parts that their drives have room for, and count them as running."""
        admitted = []
        waiting = []
        full = set()  # A drive with no room for one part has none for a later one.
        now = time.monotonic()
        for part in sorted(self._waiting, key=_priority_of):
            drive = part.drive
            if drive in full or not self._has_room(drive, part.handle.priority):
                full.add(drive)
                waiting.append(part)
                continue
            part.started = now
            if not drive.running:
                drive.counted_until = now
                self._busy_drives[drive] = None
            drive.running.append(part)
            drive.running_bytes += part.nbytes
            admitted.append(part)
        self._waiting = waiting
        return admitted

    def _hand_over(self, parts: list[ReadPart]) -> None:
        sharing: dict[DriveQueue, list[ReadPart]] = {}
        for part in parts:
            if part.direct and self._has_aio:
                sharing.setdefault(part.drive, []).append(part)
            else:
                self._give_to_thread([part])
        for group in sharing.values():
            size = -(-len(group) // self._checkers)
            for first in range(0, len(group), size):
                self._give_to_thread(group[first : first + size])

    def _give_to_thread(self, parts: list[ReadPart]) -> None:
        self._handed_over.put(parts)
        self._busy_threads += 1
        if self._threads < min(self._busy_threads, MAX_THREADS):
            with suppress(RuntimeError):  # at a limit on tasks, the parts wait for a thread that we have
                self._add_thread()

    def _add_thread(self) -> None:
        # Not an executor's, which are joined at exit: a drive that hangs must not keep the daemon from stopping.
        threading.Thread(target=self._serve, name="colibrid-read", daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        while True:
            self._run(self._handed_over.get())

    def _run(self, parts: list[ReadPart]) -> None:
        reader = self._direct_reader() if parts[0].direct else None
        if reader:
            self._run_together(reader, parts)
            return
        part, *others = parts
        with self._lock:
            self._hand_over(others)
        try:
            part.work()
        except Exception as error:
            part.error = error
        with self._lock:
            self._busy_threads -= 1
            self._hand_over(self._retire(part))
        part.is_reported = True
        part.on_end()

    def _direct_reader(self) -> DirectReader | None:
        with self._lock:
            if self._idle_direct_readers:
                return self._idle_direct_readers.pop()
            try:
                return DirectReader() if self._has_aio else None
            except OSError as error:
                log.info("Linux AIO is not available (%s), so each read takes a thread", error.strerror)
                self._has_aio = False
                return None

    def _run_together(self, reader: DirectReader, parts: list[ReadPart]) -> None:
        """Run these parts of one drive, and those that take their places in its queue, until none is left."""
        drive = parts[0].drive
        running = {part.direct: part for part in parts if part.direct}
        reader.start(list(running))
        while running:
            read = reader.next_ended()
            part = running.pop(read)
            part.error = read.error
            with self._lock:
                admitted = self._retire(part)
                following = {each.direct: each for each in admitted if each.direct and each.drive is drive}
                if len(following) < len(admitted):
                    self._hand_over([each for each in admitted if each.direct not in following])
            if following:
                running |= following
                reader.start(list(following))
            part.is_reported = True
            part.on_end()  # only now, since the client that this wakes may take our core
        reader.close_files()
        with self._lock:
            self._busy_threads -= 1
            self._idle_direct_readers.append(reader)

    def _retire(self, part: ReadPart) -> list[ReadPart]:
        """Count a part as ended, and return those that may start in its place."""
        drive = part.drive
        now = time.monotonic()
        if part.nbytes and not part.error:
            drive.throughput.add(part.nbytes, now - drive.counted_until, now)
        part.seconds = now - part.started
        drive.counted_until = now
        drive.running.remove(part)
        drive.running_bytes -= part.nbytes
        if not drive.running:
            del self._busy_drives[drive]
        return self._admit() if self._waiting else []
