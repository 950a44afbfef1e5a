"""One folder that holds a model, or some of its experts: reading blocks from it, unpacked and checked."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import zstandard

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.common.sizes import round_up
from colibrid.formats.blocks import TABLE_BLOCK_BYTES, Blocks, ChecksumBlock, RowLocation
from colibrid.formats.checksums import UNRECORDED
from colibrid.formats.mirrors import FolderContents
from colibrid.formats.runs import Run
from colibrid.ipc.protocol import PAGE_BYTES
from colibrid.policy.striping import Throughput
from colibrid.storage import files
from colibrid.storage.direct import MAX_RUNS, DirectRead

log = logging.getLogger(__name__)

FRAME_BUFFERS = 8


class ChecksumError(ColibriError):
    """A block's bytes are not the recorded ones."""


def frame_buffer_bytes(block_bytes: int) -> int:
    """A frame may start and end within a page."""
    return FRAME_BUFFERS * (block_bytes + PAGE_BYTES)


class FrameBuffers:
    """Buffers for zstd frames that have been read and are not yet decompressed into their slot."""

    def __init__(self, memory: memoryview) -> None:
        self._nbytes = len(memory) // FRAME_BUFFERS
        self._free: queue.LifoQueue[memoryview] = queue.LifoQueue()
        for start in range(0, len(memory), self._nbytes):
            self._free.put(memory[start : start + self._nbytes])

    @staticmethod
    def bytes_for(blocks: Blocks) -> int:
        return frame_buffer_bytes(blocks.largest_expert_block_bytes)

    @contextmanager
    def borrow(self) -> Iterator[memoryview]:
        try:
            buffer = self._free.get(timeout=1)
        except queue.Empty:  # reads that hang on one drive must not stop the others
            yield files.aligned_memory(self._nbytes)
            return
        try:
            yield buffer
        finally:
            self._free.put(buffer)


class Copy:
    """Any number of threads may read at once."""

    _threads = threading.local()

    def __init__(self, contents: FolderContents, blocks: Blocks, buffers: FrameBuffers | None = None) -> None:
        self.contents = contents
        self.is_direct = True
        self.decoding = Throughput()  # of one core
        self._is_asynchronous: bool | None = None  # found out at the first read, which is off the event loop
        self._blocks = blocks
        self._lock = threading.Lock()
        self._buffers = buffers or FrameBuffers(files.aligned_memory(FrameBuffers.bytes_for(blocks)))
        self._is_own = contents.folder == Path(blocks.manifest.folder)

    def blocks_of(self, item: int) -> list[ChecksumBlock]:
        return self._blocks.at(item, self.contents.places[item])

    def is_of_table(self, item: int) -> bool:
        return item > self._blocks.dense

    def read(
        self, blocks: list[ChecksumBlock], memory: memoryview, is_freed: Callable[[], bool] = lambda: False
    ) -> None:
        """Fill consecutive blocks' targets in `memory`, which starts on a page and may be written to the end of one.

        Memory that is freed meanwhile reads as zeros, whose checksums must be neither recorded nor blamed on the file.
        """
        if blocks[0].is_among_frames:
            for block in blocks:
                self._unpack(block, memory[block.target : block.target + block.nbytes])
        else:
            for run in _joined(blocks):
                self._read(run.file, run.offset, run.nbytes, memory[run.target :])
        found = [checksum(memory[block.target : block.target + block.nbytes]) for block in blocks]
        if not is_freed():
            self._compare(blocks[0].item, blocks[0].number, found)

    def direct_read(self, blocks: list[ChecksumBlock], memory: memoryview, address: int) -> DirectRead | None:
        """`read`, in the form that goes to the kernel beside others. None if these blocks can't be read that way."""
        if blocks[0].is_among_frames:
            return None
        cuts = [slice(block.target, block.target + block.nbytes) for block in blocks]
        check = partial(self._check, blocks[0].item, blocks[0].number, cuts, memory)
        return self._direct_read(list(_joined(blocks)), address, check)

    def direct_read_of(self, expert: int, memory: memoryview, address: int) -> DirectRead | None:
        """The same for all of an expert's blocks."""
        runs, frames = self.contents.places[expert]
        if frames:
            return None
        check = partial(self._check, expert, self._blocks.first_number(expert), self._blocks.cuts_of(expert), memory)
        return self._direct_read(runs, address, check)

    def _direct_read(self, runs: list[Run], address: int, check: Callable[[], None]) -> DirectRead | None:
        is_possible = self.is_direct and self._is_asynchronous and len(runs) <= MAX_RUNS
        return DirectRead(self.contents, runs, address, check) if is_possible else None

    def _check(self, item: int, first: int, cuts: Sequence[slice], memory: memoryview) -> None:
        self._compare(item, first, [checksum(memory[cut]) for cut in cuts])

    def _compare(self, item: int, first: int, found: list[int]) -> None:
        """A block's first read from the model's own folder sets its checksum. A read from a mirror never does."""
        expected = self._blocks.checksums_from(first, len(found))
        if expected == found:
            return
        pairs = zip(found, expected, strict=True)
        if self._is_own and all(recorded in (value, UNRECORDED) for value, recorded in pairs):
            self._blocks.checksums.record(first, found[: self._blocks.own_count - first])
            expected = self._blocks.checksums_from(first, len(found))  # another thread's read may have come first
        for position, value, recorded in zip(itertools.count(first - self._blocks.first_number(item)), found, expected):
            if value != recorded and not (recorded == UNRECORDED and self._is_own):
                raise self._damaged(self.blocks_of(item)[position])

    def read_alone(self, *blocks: ChecksumBlock) -> memoryview:
        """Read consecutive blocks into memory of their own."""
        moved = [block._replace(target=block.target - blocks[0].target) for block in blocks]
        nbytes = moved[-1].target + moved[-1].nbytes
        memory = files.aligned_memory(round_up(nbytes, PAGE_BYTES))
        self.read(moved, memory)
        return memory[:nbytes]

    def blocks_around(self, row: RowLocation) -> list[ChecksumBlock]:
        return self._blocks.around(row, self.contents.places[row.item])

    def read_row(self, row: RowLocation) -> tuple[bytes, int]:
        """Return a row of a table, and how many bytes were read to check it."""
        if not hasattr(self._threads, "row_buffer"):  # not a shared one, which a drive that hangs would keep
            self._threads.row_buffer = files.aligned_memory(2 * TABLE_BLOCK_BYTES)
        blocks = self.blocks_around(row)
        self.read(blocks, self._threads.row_buffer)
        data = bytes(self._threads.row_buffer[row.start % TABLE_BLOCK_BYTES :][: row.nbytes])
        return data, sum(block.nbytes for block in blocks)

    def read_sample(self) -> None:
        """Read and check one block. That is enough to catch most copies of other weights."""
        if self.contents.places:  # A mirror may hold nothing of a stage's layers.
            self.read_alone(self.blocks_of(min(self.contents.places))[0])

    def _read(self, file: str, offset: int, nbytes: int, memory: memoryview) -> None:
        path = self.contents.folder / file
        stamp = self.contents.stamps[file]
        if self.is_direct:
            try:
                files.read_exactly(path, stamp, offset, nbytes, memory[: round_up(nbytes, PAGE_BYTES)], True)
                if self._is_asynchronous is None:
                    self._is_asynchronous = files.reads_asynchronously(path)
                return None
            except files.DirectRefusedError:
                with self._lock:
                    if self.is_direct:
                        log.warning("%s refuses direct reads, so it is read through the page cache", path.parent)
                    self.is_direct = False
        return files.read_exactly(path, stamp, offset, nbytes, memory[:nbytes], False)

    def _unpack(self, block: ChecksumBlock, target: memoryview) -> None:
        if block.stored_bytes > block.nbytes:
            raise self._damaged(block)
        with self._buffers.borrow() as buffer:
            skipped = block.offset % PAGE_BYTES
            self._read(block.file, block.offset - skipped, skipped + block.stored_bytes, buffer)
            stored = buffer[skipped : skipped + block.stored_bytes]
            if block.stored_bytes == block.nbytes:
                target[:] = stored
                return
            if not hasattr(self._threads, "decompressor"):  # one can't be shared between threads
                self._threads.decompressor = zstandard.ZstdDecompressor()
            started = time.thread_time()
            try:
                count = self._threads.decompressor.stream_reader(stored, len(stored)).readinto(target)
            except zstandard.ZstdError as error:
                raise self._damaged(block) from error
            if count != block.nbytes:
                raise self._damaged(block)
            with self._lock:
                self.decoding.add(count, time.thread_time() - started, time.monotonic())

    def _damaged(self, block: ChecksumBlock) -> ColibriError:
        path = Path(self.contents.folder, block.file)
        if block.file == self._blocks.manifest.indexer:
            return ColibriError(
                f"{path}, the model's indexer, is damaged: a checksum fails. "
                f"`colibrid add {self._blocks.manifest.path} --indexer SOURCE` takes it again"
            )
        return ChecksumError(f"{path} is damaged or different: the checksum of {self._blocks.name(block.item)} fails")


def _joined(blocks: list[ChecksumBlock]) -> Iterator[Run]:
    """Each stretch that one read can fill."""
    first = blocks[0]
    nbytes = 0
    for block in blocks:
        if (block.file, block.offset, block.target) != (first.file, first.offset + nbytes, first.target + nbytes):
            yield Run(first.file, first.offset, nbytes, first.target)
            first = block
            nbytes = 0
        nbytes += block.nbytes
    yield Run(first.file, first.offset, nbytes, first.target)
