"""The disk tier of one model: its own folder and its mirrors, read as one."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.formats.blocks import Blocks, ChecksumBlock, RowLocation
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.manifest import Manifest
from colibrid.formats.mirrors import mirror_contents, own_contents
from colibrid.policy.striping import part_bytes_for, share_blocks
from colibrid.storage import sources
from colibrid.storage.copies import ChecksumError, Copy, FrameBuffers
from colibrid.storage.readers import Priority, Readers, ReadHandle, ReadPart
from colibrid.storage.rows import RowRead
from colibrid.storage.sources import Source

# A drive that is given nothing for this long gets one block, or we would never learn that it has sped up.
EXPLORE_SECONDS = 1.0
# Dense weights are read so many blocks at a time, so that other models' misses get their turn on the drive.
_DENSE_BLOCKS = 64

Prepare = Callable[[int, int], object]  # called with the offset and size of each range before it is written


class AbandonedError(Exception):
    """A read was cancelled, or gave up on a drive that hangs. Its memory may be written until `ended` is done."""

    def __init__(self, ended: asyncio.Future[None]) -> None:
        self.ended = ended


class _Read(NamedTuple):
    item: int
    memory: memoryview
    handle: ReadHandle
    prepare: Prepare
    is_freed: Callable[[], bool]


class _Share(NamedTuple):
    source: Source
    blocks: list[ChecksumBlock]
    part: ReadPart


class Store:
    def __init__(self, blocks: Blocks, readers: Readers, buffers: FrameBuffers | None = None) -> None:
        self.blocks = blocks
        self._readers = readers
        self._buffers = buffers
        self._freed = threading.Event()
        self._decoders = max(1, default_threads() // 2)  # the cores that decompression may take from the clients
        self.sources = [self._own_source()]

    @property
    def problems(self) -> list[str]:
        """Why copies are dropped. With only one copy this is empty, and its errors fail the requests instead."""
        return [source.problem for source in self.sources if source.problem and len(self.sources) > 1]

    def _own_source(self) -> Source:
        copy = Copy(own_contents(self.blocks), self.blocks, self._buffers)
        source = Source(copy.contents.folder, lambda: copy, self._readers)
        source.use(copy)
        return source

    def _mirror(self, folder: Path) -> Source:
        return Source(
            folder, lambda: Copy(mirror_contents(folder, self.blocks), self.blocks, self._buffers), self._readers
        )

    async def update(self, manifest: Manifest, mirrors: list[str], checksums: BlockChecksums | None = None) -> None:
        """`manifest` is of the same weights, which may have been moved or copied."""
        known = self.blocks.manifest
        if checksums:
            self.blocks.checksums = checksums
        if manifest is not known and not known.has_same_stamps():
            self.blocks = await asyncio.to_thread(Blocks, manifest, self.blocks.checksums)
            self.close()
            self.sources = [self._own_source()]
        old = {source.folder: source for source in self.sources[1:]}
        folders = [folder for folder in map(Path, mirrors) if folder != self.sources[0].folder]
        self.sources[1:] = [old.pop(folder) if folder in old else self._mirror(folder) for folder in folders]
        for source in old.values():
            source.close()
        await asyncio.gather(*(source.check() for source in self.sources[1:]))

    async def read_dense(self, memory: memoryview, handle: ReadHandle, prepare: Prepare) -> None:
        """Read from the model's own folder, and a mirror only if that fails: this memory can't be quarantined."""
        read = _Read(self.blocks.dense, memory, handle, prepare, self._freed.is_set)
        source = self.sources[0]
        blocks = _copy_of(source).blocks_of(read.item)
        for start in range(0, len(blocks), _DENSE_BLOCKS):
            await self._read_with_retries(read, _split_into_parts(read, source, blocks[start : start + _DENSE_BLOCKS]))

    async def read_expert(self, expert: int, memory: memoryview, handle: ReadHandle, prepare: Prepare) -> None:
        read = _Read(expert, memory, handle, prepare, self._freed.is_set)
        shares = []
        start = 0
        for source, count in self._stripe(expert, handle):
            shares += _split_into_parts(read, source, _copy_of(source).blocks_of(expert)[start : start + count])
            start += count
        await self._read_with_retries(read, shares)

    async def read_rows(self, rows: list[RowLocation]) -> tuple[bytes, int]:
        """Return these rows of a table end to end, and how many bytes were read for them."""
        read = RowRead(rows, self._readers)
        candidates = self._in_order(self.sources)
        for number, source in enumerate(candidates, 1):
            others = [each for each in candidates[number:] if not each.problem]
            has_others = all(any(each.has_item(row.item) for each in others) for row in read.missing)
            await read.try_source(source, may_give_up=has_others)
        if read.missing:
            raise self._failure(read.errors)
        return b"".join(read.found[row][0] for row in rows), sum(nbytes for _, nbytes in read.found.values())

    def _sources_with(self, item: int) -> list[Source]:
        return self._in_order([source for source in self.sources if source.has_item(item)])

    def _in_order(self, candidates: list[Source]) -> list[Source]:
        """Healthy ones first, then dropped ones, and last those that hang."""
        return sorted(
            candidates, key=lambda each: (True, self._readers.longest_wait(each.drive)) if each.problem else ()
        )

    def _stripe(self, expert: int, handle: ReadHandle) -> list[tuple[Source, int]]:
        """How many of the expert's blocks each source reads."""
        candidates = self._sources_with(expert)
        count = self.blocks.count_in(expert)
        healthy = [source for source in candidates if not source.problem]
        if len(healthy) < 2 or not handle.may_stripe:
            return [(candidates[0], count)]
        # Decoding takes cores from the clients, so a compressed copy helps only if decoding outruns the raw ones.
        raw = [source for source in healthy if not _copy_of(source).contents.places[expert].frames]
        raw_rate = sum(source.drive.throughput.rate for source in raw)
        useful = [each for each in healthy if each in raw or _copy_of(each).decoding.rate * self._decoders >= raw_rate]
        block_bytes = self.blocks.layouts[expert].end / count
        backlogs = [self._readers.backlog_bytes(source.drive, handle.priority) / block_bytes for source in useful]
        rates = [source.drive.throughput.rate for source in useful]
        counts = dict(zip(useful, share_blocks(count, backlogs, rates), strict=True))
        for source in healthy:
            is_stale = time.monotonic() - source.drive.throughput.measured_at > EXPLORE_SECONDS
            if is_stale and not counts.get(source) and not self._readers.backlog_bytes(source.drive, Priority.WARM_UP):
                counts[max(counts, key=counts.__getitem__)] -= 1
                counts[source] = 1
        return [(source, count) for source, count in counts.items() if count]

    async def _read_with_retries(self, read: _Read, shares: list[_Share]) -> None:
        await self._run(read, shares)
        for share in shares:
            if share.part.error:
                for block in share.blocks:
                    await self._retry_block(read, block.number - self.blocks.first_number(read.item), share.source)

    async def _run(self, read: _Read, shares: list[_Share]) -> None:
        ended = self._readers.submit([share.part for share in shares])
        while not ended.done():
            await asyncio.wait([ended], timeout=sources.STALL_SECONDS / 4)
            if not ended.done() and read.item != self.blocks.dense and self._can_avoid_stall(read, shares):
                self._readers.change(read.handle, Priority.CANCELLED)
                raise AbandonedError(ended)
        best_rate = max(
            (each.drive.throughput.rate for each in self._sources_with(read.item) if not each.problem), default=0
        )
        for source, blocks, part in shares:
            if part.started and not part.error:
                nbytes = sum(block.stored_bytes for block in blocks)
                source.bytes_read += nbytes
                read.handle.bytes_read += nbytes
                source.drop_if_slow(part, best_rate)
        if not all(share.part.started for share in shares):
            raise AbandonedError(ended)

    def _can_avoid_stall(self, read: _Read, shares: list[_Share]) -> bool:
        """Whether this read is waiting for a drive that hangs, while another copy has the item."""
        candidates = self._sources_with(read.item)
        stalled = {source for source in candidates if source.drop_if_stalled()}
        return len(stalled) < len(candidates) and any(
            each.source in stalled and not each.part.seconds for each in shares
        )

    async def _retry_block(self, read: _Read, position: int, failed: Source) -> None:
        """Try one block on each copy in turn. The one that failed goes first, to see whether this is the bad block."""
        errors = []
        candidates = self._sources_with(read.item)
        for source in dict.fromkeys(candidates if failed.problem else [failed, *candidates]):
            if not source.has_item(read.item):  # a mirror that has been written anew meanwhile
                continue
            block = _copy_of(source).blocks_of(read.item)[position]
            [share] = _split_into_parts(read, source, [block])
            await self._run(read, [share])
            if not share.part.error:
                return
            errors.append(share.part.error)
            source.drop(sources.explain_read(share.part.error), block)
        raise self._failure(errors)

    def _failure(self, errors: list[Exception]) -> ColibriError:
        advice = ""
        if any(isinstance(error, ChecksumError) for error in errors):
            advice = ". `colibrid verify` checks the whole model"
            if not self.blocks.manifest.checksums:
                advice += ". After a change on purpose, run `colibrid verify MODEL --accept`"
        return ColibriError("; ".join(map(sources.explain_read, errors)) + advice)

    def discard(self) -> None:
        """Close, before freeing the memory that reads may still be filling. What those return is not to be used."""
        self._freed.set()
        self.close()

    def close(self) -> None:
        for source in self.sources:
            source.close()


def _copy_of(source: Source) -> Copy:
    assert source.copy
    return source.copy


def _split_into_parts(read: _Read, source: Source, blocks: list[ChecksumBlock]) -> list[_Share]:
    copy = _copy_of(source)

    def work(some: list[ChecksumBlock]) -> None:
        read.prepare(some[0].target, some[-1].target + some[-1].nbytes - some[0].target)
        copy.read(some, read.memory, read.is_freed)

    largest = max(block.nbytes for block in blocks)
    # Each zstd frame is a part of its own, so that many cores decode one expert.
    most_blocks = 1 if blocks[0].is_among_frames else part_bytes_for(source.drive.throughput.rate) // largest
    parts = -(-len(blocks) // most_blocks)
    edges = [len(blocks) * part // parts for part in range(parts + 1)]
    groups = [blocks[start:stop] for start, stop in itertools.pairwise(edges)]
    return [
        _Share(
            source, some, ReadPart(source.drive, read.handle, sum(block.nbytes for block in some), partial(work, some))
        )
        for some in groups
    ]
