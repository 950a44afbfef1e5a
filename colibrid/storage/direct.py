"""Running many direct reads on one thread: they go to the kernel together, and each is checked as it ends.

Any trouble simply fails a read. The retry, which reads it the plain way, finds out why.
"""

import ctypes
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB
from colibrid.formats.manifest import FileStamp
from colibrid.formats.mirrors import FolderContents
from colibrid.formats.runs import Run
from colibrid.ipc.protocol import PAGE_BYTES
from colibrid.storage import aio

# Neighbouring ranges are read as one up to this size. All the experts in it must wait for the whole.
MERGED_BYTES = 4 * MIB
MAX_RUNS = 8  # in one read, so that a full queue of them fits the kernel's


@dataclass(eq=False, slots=True)
class DirectRead:
    contents: FolderContents
    runs: list[Run]
    address: int  # that the runs' targets count from
    check: Callable[[], None]  # raises if the bytes are wrong
    requests_left: int = 0
    error: Exception | None = None


@dataclass(eq=False, slots=True)
class _Request:
    """One range of a file, for one read or several."""

    descriptor: int
    offset: int
    nbytes: int  # that must arrive. The buffers go on to the end of a page
    buffers: list[int]
    reads: list[DirectRead]
    # Neighbours often share a page, which is read for the first and copied to the second: (to, from).
    shared_pages: list[tuple[int, int]]

    def extend(self, read: DirectRead, run: Run, address: int, length: int) -> None:
        if run.offset < self.offset + self.nbytes:
            self.shared_pages.append((address, self.buffers[-2] + self.buffers[-1] - PAGE_BYTES))
            address += PAGE_BYTES
            length -= PAGE_BYTES
        self.buffers += (address, length)
        self.nbytes = run.offset + run.nbytes - self.offset
        self.reads.append(read)


class DirectReader:
    """For one thread at a time, and the files of one folder at a time."""

    def __init__(self) -> None:
        self._aio = aio.Aio()
        self._tags = itertools.count()
        self._requests: dict[int, _Request] = {}  # by tag
        self._descriptors: dict[FileStamp, int] = {}
        self._running: dict[DirectRead, None] = {}

    def start(self, reads: list[DirectRead]) -> None:
        requests: list[_Request] = []
        by_end: dict[tuple[int, int], _Request] = {}  # by descriptor, and the offset at which their last page ends
        for read in reads:
            self._running[read] = None
            try:
                descriptors = [self._open(read.contents, run.file) for run in read.runs]
            except (OSError, ColibriError) as error:
                read.error = error
                continue
            read.requests_left = len(read.runs)
            for run, descriptor in zip(read.runs, descriptors, strict=True):
                address = read.address + run.target
                length = run.nbytes + -run.nbytes % PAGE_BYTES
                request = by_end.pop((descriptor, run.offset), None)
                if not request and length > PAGE_BYTES:
                    request = by_end.pop((descriptor, run.offset + PAGE_BYTES), None)
                if request and request.nbytes + length <= MERGED_BYTES:
                    request.extend(read, run, address, length)
                else:
                    request = _Request(descriptor, run.offset, run.nbytes, [address, length], [read], [])
                    requests.append(request)
                by_end[descriptor, run.offset + length] = request
        self._submit(requests)

    def _submit(self, requests: list[_Request]) -> None:
        tagged = dict(zip(self._tags, requests, strict=False))
        self._requests |= tagged
        self._note(
            self._aio.submit([(tag, each.descriptor, each.offset, each.buffers) for tag, each in tagged.items()])
        )

    def _open(self, contents: FolderContents, file: str) -> int:
        stamp = contents.stamps[file]
        if stamp not in self._descriptors:
            descriptor = os.open(contents.folder / file, os.O_RDONLY | os.O_NONBLOCK | os.O_DIRECT)
            if not stamp.matches(os.fstat(descriptor)):  # so that another file's bytes never reach the target
                os.close(descriptor)
                raise ColibriError(f"{file} has changed")
            self._descriptors[stamp] = descriptor
        return self._descriptors[stamp]

    def _note(self, results: list[tuple[int, int]]) -> None:
        for tag, result in results:
            request = self._requests.pop(tag)
            for target, source in request.shared_pages:
                ctypes.memmove(target, source, PAGE_BYTES)
            for read in request.reads:
                read.requests_left -= 1
                if result < request.nbytes:
                    read.error = ColibriError(f"a direct read of {request.nbytes} bytes returned {result}")

    def next_ended(self) -> DirectRead:
        """Wait for a read to end, and check it."""
        while True:
            read = min(self._running, key=_requests_left)
            if not read.requests_left:
                break
            # Its runs may have been merged with each other, so that fewer requests are left than it counts.
            self._note(self._aio.wait(min(read.requests_left, len(self._requests))))
        del self._running[read]
        try:
            if not read.error:
                self._require_unchanged(read)
                read.check()
        except Exception as error:
            read.error = error
        return read

    def _require_unchanged(self, read: DirectRead) -> None:
        for file in {run.file for run in read.runs}:
            stamp = read.contents.stamps[file]
            if not stamp.matches(os.fstat(self._descriptors[stamp])):
                raise ColibriError(f"{file} has changed")

    def close_files(self) -> None:
        """Call it when no read is left. A file that has been replaced meanwhile is then noticed by the next."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _requests_left(read: DirectRead) -> int:
    return read.requests_left
