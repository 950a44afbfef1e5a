"""The I/O threads. They keep each drive's queue full, and serve misses before prefetches.

A thread that finishes one part starts the next itself, so no drive waits for the event loop.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from colibrid.common.sizes import MIB
from colibrid.policy.striping import Throughput

MAX_THREADS = 32
QUEUE_DEPTH = 8  # parts in flight on one drive
# Parts that nobody waits for start only on a nearly idle device, so that a demand read finds little ahead of it.
BACKGROUND_QUEUE_DEPTH = 4
BACKGROUND_BYTES = 16 * MIB


class Priority(IntEnum):
    """A lower number goes first."""

    CANCELLED = 0
    DEMAND = 1
    PREFETCH = 2
    WARM_UP = 3


@dataclass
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
    counted_until: float = 0.0  # its busy time up to here is counted in `throughput`


@dataclass(eq=False)
class ReadPart:
    """The piece of a read that one thread does."""

    drive: DriveQueue
    handle: ReadHandle
    nbytes: int
    work: Callable[[], object]
    started: float = 0.0  # stays 0 if it is cancelled first
    seconds: float = 0.0
    error: Exception | None = None
    on_end: Callable[[], None] = lambda: None


class Readers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[ReadPart] = []
        self._running: list[ReadPart] = []
        self._handed_over: queue.SimpleQueue[ReadPart] = queue.SimpleQueue()
        self._threads = 0
        self._add_thread()

    def submit(self, parts: list[ReadPart]) -> asyncio.Future[None]:
        """The future is done when no part will touch memory again, whether or not they succeeded.

        Wait for it with `asyncio.wait`, which doesn't cancel it.
        """
        loop = asyncio.get_running_loop()
        left = len(parts)
        ended: asyncio.Future[None] = loop.create_future()

        def count_down() -> None:
            nonlocal left
            left -= 1
            if not left:
                with suppress(RuntimeError):  # the daemon is stopping
                    loop.call_soon_threadsafe(ended.set_result, None)

        for part in parts:
            part.on_end = count_down
        with self._lock:
            self._waiting += parts
            self._dispatch()
        return ended

    def change(self, handle: ReadHandle, priority: Priority) -> None:
        """Change a read's priority. Cancelling is final, and doesn't stop parts that have started."""
        with self._lock:
            if handle.priority not in (priority, Priority.CANCELLED):
                handle.priority = priority
                self._dispatch()

    def backlog_bytes(self, drive: DriveQueue, priority: Priority) -> int:
        """What a new part would wait for."""
        with self._lock:
            ahead = [part for part in self._waiting if part.drive is drive and part.handle.priority <= priority]
            return sum(part.nbytes for part in (*drive.running, *ahead))

    def longest_wait(self, drive: DriveQueue) -> float:
        with self._lock:
            return time.monotonic() - drive.running[0].started if drive.running else 0.0

    def _is_nearly_idle(self, device: int) -> bool:
        sizes = [part.nbytes for part in self._running if part.drive.device == device]
        return len(sizes) < BACKGROUND_QUEUE_DEPTH and sum(sizes) < BACKGROUND_BYTES

    def _dispatch(self) -> None:
        waiting = sorted(self._waiting, key=lambda part: part.handle.priority)
        self._waiting = []
        for part in waiting:
            drive = part.drive
            priority = part.handle.priority
            if priority == Priority.CANCELLED:
                part.on_end()
            elif (
                len(drive.running) < QUEUE_DEPTH
                and len(self._running) < MAX_THREADS
                and (priority == Priority.DEMAND or self._is_nearly_idle(drive.device))
            ):
                self._start(part)
            else:
                self._waiting.append(part)

    def _start(self, part: ReadPart) -> None:
        part.started = time.monotonic()
        if not part.drive.running:
            part.drive.counted_until = part.started
        part.drive.running.append(part)
        self._running.append(part)
        self._handed_over.put(part)
        if len(self._running) > self._threads:
            with suppress(RuntimeError):  # at a limit on tasks, the part waits for a thread that we have
                self._add_thread()

    def _add_thread(self) -> None:
        # Not an executor's, which are joined at exit: a drive that hangs must not keep the daemon from stopping.
        threading.Thread(target=self._serve, name="colibrid-read", daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        while True:
            self._run(self._handed_over.get())

    def _run(self, part: ReadPart) -> None:
        try:
            part.work()
        except Exception as error:
            part.error = error
        with self._lock:
            drive = part.drive
            now = time.monotonic()
            if part.nbytes and not part.error:
                drive.throughput.add(part.nbytes, now - drive.counted_until, now)
            part.seconds = now - part.started
            drive.counted_until = now
            drive.running.remove(part)
            self._running.remove(part)
            self._dispatch()
            part.on_end()
