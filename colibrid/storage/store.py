"""The disk tier of one model: its own folder and its mirrors, read as one."""

import asyncio
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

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
from colibrid.storage.reads import Prepare, Read, ReadsInFlight, Share
from colibrid.storage.rows import RowRead
from colibrid.storage.sources import Source

# A drive that is given nothing for this long gets one block, or we would never learn that it has sped up.
EXPLORE_SECONDS = 1.0
# Dense weights are read so many blocks at a time, so that other models' misses get their turn on the drive.
_DENSE_BLOCKS = 64


class Store:
    def __init__(self, blocks: Blocks, readers: Readers, buffers: FrameBuffers | None = None) -> None:
        self.blocks = blocks
        self._readers = readers
        self._buffers = buffers
        self._freed = threading.Event()
        self._decoders = max(1, default_threads() // 2)  # the cores that decompression may take from the clients
        self._in_flight = ReadsInFlight(readers, self._end_attempt, self._can_avoid_stall)
        self._retries: dict[Read, asyncio.Future[None]] = {}  # each attempt at one block, and who waits for it
        self._retrying: set[asyncio.Task[None]] = set()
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
            self.blocks.use_checksums(checksums)
        if manifest is not known and not known.has_same_stamps():
            self.blocks = await asyncio.to_thread(self.blocks.at_new_files, manifest)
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
        source = self.sources[0]
        blocks = _copy_of(source).blocks_of(self.blocks.dense)
        for start in range(0, len(blocks), _DENSE_BLOCKS):
            read = Read(self.blocks.dense, memory, handle, prepare)
            read.shares = self._split_into_parts(read, source, blocks[start : start + _DENSE_BLOCKS])
            await _until_ended(read, self._in_flight.start)

    async def read_expert(self, expert: int, memory: memoryview, handle: ReadHandle) -> None:
        await _until_ended(Read(expert, memory, handle), self.read_experts)

    def read_experts(self, reads: list[Read]) -> None:
        """Start them together. The `on_end` of each is called once it is intact, or has an `error`."""
        planned = Counter[Source]()  # bytes, which the drives' queues don't show yet
        for read in reads:
            source = self.sources[0]
            if len(self.sources) == 1 and (share := self._in_one_part(read, source)):
                read.shares = [share]
                continue
            start = 0
            for source, count in self._stripe(read.item, read.handle, planned):
                blocks = _copy_of(source).blocks_of(read.item)[start : start + count]
                read.shares += self._split_into_parts(read, source, blocks)
                planned[source] += sum(block.nbytes for block in blocks)
                start += count
        self._in_flight.start(reads)

    def collect(self) -> None:
        """Call the `on_end` of the reads that have ended now, and not a little later."""
        self._in_flight.collect()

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

    def _stripe(self, expert: int, handle: ReadHandle, planned: Counter[Source]) -> list[tuple[Source, int]]:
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
        backlogs = [
            (self._readers.backlog_bytes(each.drive, handle.priority) + planned[each]) / block_bytes for each in useful
        ]
        rates = [source.drive.throughput.rate for source in useful]
        counts = dict(zip(useful, share_blocks(count, backlogs, rates), strict=True))
        for source in healthy:
            is_stale = time.monotonic() - source.drive.throughput.measured_at > EXPLORE_SECONDS
            has_work = counts.get(source) or planned[source]
            if is_stale and not has_work and not self._readers.backlog_bytes(source.drive, Priority.WARM_UP):
                counts[max(counts, key=counts.__getitem__)] -= 1
                counts[source] = 1
        return [(source, count) for source, count in counts.items() if count]

    def _in_one_part(self, read: Read, source: Source) -> Share | None:
        """The quick way for a small expert, which spares listing its blocks."""
        copy = _copy_of(source)
        nbytes = self.blocks.layouts[read.item].end
        if not read.address or nbytes > part_bytes_for(source.drive.throughput.rate):
            return None
        direct = copy.direct_read_of(read.item, read.memory, read.address)
        if not direct:
            return None
        work = partial(self._work, read, copy, None)
        stored_bytes = sum([run.nbytes for run in direct.runs])
        return Share(source, None, stored_bytes, ReadPart(source.drive, read.handle, nbytes, work, direct))

    def _split_into_parts(self, read: Read, source: Source, blocks: list[ChecksumBlock]) -> list[Share]:
        copy = _copy_of(source)
        largest = max(block.nbytes for block in blocks)
        # Each zstd frame is a part of its own, so that many cores decode one expert.
        most_blocks = 1 if blocks[0].is_among_frames else part_bytes_for(source.drive.throughput.rate) // largest
        parts = -(-len(blocks) // most_blocks)
        edges = [len(blocks) * part // parts for part in range(parts + 1)]
        shares = []
        for start, stop in itertools.pairwise(edges):
            some = blocks[start:stop]
            nbytes = sum(block.nbytes for block in some)
            direct = copy.direct_read(some, read.memory, read.address) if read.address else None
            part = ReadPart(source.drive, read.handle, nbytes, partial(self._work, read, copy, some), direct)
            shares.append(Share(source, some, sum(block.stored_bytes for block in some), part))
        return shares

    def _work(self, read: Read, copy: Copy, blocks: list[ChecksumBlock] | None) -> None:
        blocks = blocks or copy.blocks_of(read.item)
        if read.prepare:
            read.prepare(blocks[0].target, blocks[-1].target + blocks[-1].nbytes - blocks[0].target)
        copy.read(blocks, read.memory, self._freed.is_set)

    def _end_attempt(self, read: Read) -> None:
        shares = read.shares
        read.shares = []  # They refer back to it, and a cycle would keep its memory until the next collection.
        failed = []
        for share in shares:
            source, _, stored_bytes, part = share
            if part.error:
                failed.append(share)
            elif part.seconds:
                source.bytes_read += stored_bytes
                read.handle.bytes_read += stored_bytes
                if len(self.sources) > 1:
                    source.drop_if_slow(part, self._best_rate(read.item))
        if read in self._retries:
            self._retries.pop(read).set_result(None)
        elif failed and not read.error:
            task = asyncio.create_task(self._retry(read, failed))
            self._retrying.add(task)
            task.add_done_callback(self._retrying.discard)
        else:
            read.on_end(read)

    def _best_rate(self, item: int) -> float:
        return max((each.drive.throughput.rate for each in self._sources_with(item) if not each.problem), default=0)

    def _can_avoid_stall(self, read: Read) -> bool:
        """Whether this read of an expert is waiting for a drive that hangs, while another copy has it."""
        if read.item == self.blocks.dense:
            return False
        candidates = self._sources_with(read.item)
        stalled = {source for source in candidates if source.drop_if_stalled()}
        return len(stalled) < len(candidates) and any(
            each.source in stalled and not each.part.is_reported for each in read.shares
        )

    async def _retry(self, read: Read, failed: list[Share]) -> None:
        first = self.blocks.first_number(read.item)
        try:
            for source, blocks, *_ in failed:
                positions = (
                    [each.number - first for each in blocks] if blocks else range(self.blocks.count_in(read.item))
                )
                for position in positions:
                    await self._retry_block(read, position, source)
            if read.publish:
                read.publish()
                read.announce()
        except Exception as error:
            read.error = error
        read.on_end(read)

    async def _retry_block(self, read: Read, position: int, failed: Source) -> None:
        """Try one block on each copy in turn. The one that failed goes first, to see whether this is the bad block."""
        errors = []
        candidates = self._sources_with(read.item)
        for source in dict.fromkeys(candidates if failed.problem else [failed, *candidates]):
            if not source.has_item(read.item):  # a mirror that has been written anew meanwhile
                continue
            block = _copy_of(source).blocks_of(read.item)[position]
            attempt = Read(read.item, read.memory, read.handle, read.prepare)
            [share] = attempt.shares = self._split_into_parts(attempt, source, [block])
            ended = self._retries[attempt] = asyncio.get_running_loop().create_future()
            self._in_flight.start([attempt])
            await asyncio.wait([ended])
            if attempt.error:
                raise attempt.error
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


async def _until_ended(read: Read, start: Callable[[list[Read]], None]) -> None:
    ended = asyncio.Event()
    read.on_end = lambda _: ended.set()
    start([read])
    await ended.wait()
    if read.error:
        raise read.error
