"""Each expert is cut into blocks: the unit that is checksummed, compressed, and shared between drives.

The dense weights are cut the same way, and so are the segments of any tables. These are the model's *items*: first the
experts, then the dense weights, then the segments.
Stored checksums and frames depend on where the cuts fall, so that is part of the formats.
"""

import bisect
import functools
import itertools
from typing import NamedTuple

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.common.sizes import MIB, round_up
from colibrid.formats.checksums import BlockChecksums, Words
from colibrid.formats.manifest import Manifest
from colibrid.formats.runs import MemoryLayout, Run, is_added, lay_out, split
from colibrid.formats.tables import row_bytes_of, segments_of
from colibrid.ipc.protocol import PAGE_BYTES

# Enough blocks to share finely between drives, and none so small that reading it alone is slow.
BLOCKS_PER_ITEM = 16
SMALLEST_BLOCK_BYTES = MIB // 8
LARGEST_BLOCK_BYTES = MIB
INDEXER_BLOCK_BYTES = MIB
# A block is read whole for one row. Smaller ones would read no faster, and their checksums would fill memory.
TABLE_BLOCK_BYTES = 32768


class ItemLocation(NamedTuple):
    """Where one folder keeps an item."""

    runs: list[Run]  # if it has frames, they follow one another from the start of the first run
    frames: bytes = b""


class ChecksumBlock(NamedTuple):
    item: int
    number: int  # in the whole model
    file: str
    offset: int
    stored_bytes: int  # fewer than `nbytes` for a zstd frame
    target: int  # in the item's memory
    nbytes: int
    is_among_frames: bool  # so it needn't start on a page


class TableItems(NamedTuple):
    first_item: int
    first_rows: list[int]  # of each of its items, and then the number of all rows
    row_bytes: int


class DenseLayout(NamedTuple):
    memory: MemoryLayout
    block_bytes: int


class RowLocation(NamedTuple):
    item: int
    start: int  # in the item's memory
    nbytes: int


def block_bytes_for(item_bytes: int) -> int:
    even = round_up(-(-item_bytes // BLOCKS_PER_ITEM), PAGE_BYTES)
    return min(max(even, SMALLEST_BLOCK_BYTES), LARGEST_BLOCK_BYTES)


@functools.lru_cache(4096)  # Most experts are cut like many others.
def _cuts(runs: tuple[tuple[int, int], ...], step: int) -> tuple[slice, ...]:
    cuts = split([Run("", 0, nbytes, target) for target, nbytes in runs], step)
    return tuple(slice(cut.target, cut.target + cut.nbytes) for cut in cuts)


def _key_of(run: Run) -> int:
    return checksum(f"{run.file} {run.offset} {run.nbytes}".encode())


def _own_bytes(runs: list[Run]) -> int:
    return sum(round_up(run.nbytes, PAGE_BYTES) for run in runs if not is_added(run.file))


def _dense_layout(manifest: Manifest) -> DenseLayout:
    memory = lay_out(manifest.dense)
    return DenseLayout(memory, block_bytes_for(_own_bytes(memory.runs)))


class Blocks:
    """How one model's items are cut into blocks, and those blocks' checksums."""

    def __init__(
        self, manifest: Manifest, checksums: BlockChecksums | None = None, dense_layout: DenseLayout | None = None
    ) -> None:
        """Without `checksums`, it has a converted model's own, or else none yet."""
        self.manifest = manifest
        self.dense = len(manifest.experts)  # the item number of the dense weights
        dense_memory, self.dense_block_bytes = dense_layout or _dense_layout(manifest)
        self.layouts = [*(lay_out(expert.matrices) for expert in manifest.experts), dense_memory]
        self._block_bytes = [block_bytes_for(layout.end) for layout in self.expert_layouts]
        self.largest_expert_block_bytes = max(self._block_bytes, default=0)
        self._block_bytes.append(self.dense_block_bytes)
        self._expert_cuts: dict[int, tuple[slice, ...]] = {}
        self.tables: dict[str, TableItems] = {}
        for name, parts in manifest.tables.items():
            segments = list(segments_of(parts))
            first_rows = [0, *itertools.accumulate(segment.shape[0] for segment in segments)]
            self.tables[name] = TableItems(len(self.layouts), first_rows, row_bytes_of(parts[0]))
            self.layouts += [lay_out({name: segment}) for segment in segments]
            self._block_bytes += [TABLE_BLOCK_BYTES] * len(segments)
        counts = (
            sum(-(-run.nbytes // self._step(item, run)) for run in layout.runs)
            for item, layout in enumerate(self.layouts)
        )
        self._first_numbers = [0, *itertools.accumulate(counts)]
        # An added indexer's blocks come after these, and its file brings their checksums.
        self.own_count = self._first_numbers[-1] - len(manifest.indexer_checksums)
        self.checksum_bytes = 8 * self.own_count
        self.checksums = checksums or BlockChecksums(manifest.checksums or bytes(self.checksum_bytes))

    @property
    def expert_layouts(self) -> list[MemoryLayout]:
        return self.layouts[: self.dense]

    @property
    def first_expert(self) -> int:
        """Its number in the whole model."""
        return 0

    def use_checksums(self, checksums: BlockChecksums) -> None:
        self.checksums = checksums

    def at_new_files(self, manifest: Manifest) -> "Blocks":
        """`manifest` is of the same weights, which have been moved or copied."""
        return Blocks(manifest, self.checksums)

    def dense_blocks(self) -> list[ChecksumBlock]:
        return self.at(self.dense, ItemLocation(self.layouts[self.dense].runs))

    def _step(self, item: int, run: Run) -> int:
        return INDEXER_BLOCK_BYTES if is_added(run.file) else self._block_bytes[item]

    def _cut(self, item: int, runs: list[Run]) -> list[Run]:
        return [cut for run in runs for cut in split([run], self._step(item, run))]

    def cuts_of(self, expert: int) -> tuple[slice, ...]:
        """Where each of an expert's blocks lies in its memory."""
        if expert not in self._expert_cuts:
            runs = tuple((run.target, run.nbytes) for run in self.layouts[expert].runs)
            self._expert_cuts[expert] = _cuts(runs, self._block_bytes[expert])
        return self._expert_cuts[expert]

    def checksums_from(self, first: int, count: int) -> list[int]:
        end = first + count
        own = self.checksums.between(first, min(end, self.own_count))
        if end <= self.own_count:
            return own
        return [*own, *self.manifest.indexer_checksums[max(0, first - self.own_count) : end - self.own_count]]

    def keys(self) -> Words:
        """For each of the model's own blocks, a hash of where it lies."""
        cuts = (cut for item in range(self.dense + 1) for cut in self._cut(item, self.layouts[item].runs))
        keys = [np.fromiter(map(_key_of, cuts), "<u8")]
        for item in range(self.dense + 1, len(self.layouts)):  # A table has too many blocks to hash each.
            keys.append(np.uint64(_key_of(self.layouts[item].runs[0])) + np.arange(self.count_in(item), dtype="<u8"))
        return np.concatenate(keys)[: self.own_count]

    def first_number(self, item: int) -> int:
        return self._first_numbers[item]

    def count_in(self, item: int) -> int:
        return self._first_numbers[item + 1] - self._first_numbers[item]

    def name(self, item: int) -> str:
        if item == self.dense:
            return "the dense weights"
        if item > self.dense:
            return f"a part of {next(iter(self.layouts[item].placed))}"
        return f"expert {self.manifest.experts[item].index} of layer {self.manifest.experts[item].layer}"

    def place(self, item: int, runs: list[Run], frames: bytes) -> ItemLocation:
        if frames and len(frames) != 4 * self.count_in(item):
            raise ColibriError(f"{runs[0].file} is damaged: its header miscounts the frames of {self.name(item)}")
        return ItemLocation(runs, frames)

    def own_places(self) -> dict[int, ItemLocation]:
        frames = {item: expert.frames for item, expert in enumerate(self.manifest.experts)}
        return {item: self.place(item, layout.runs, frames.get(item, b"")) for item, layout in enumerate(self.layouts)}

    def locate_row(self, table: str, row: int) -> RowLocation:
        first_item, first_rows, row_bytes = self.tables[table]
        segment = bisect.bisect(first_rows, row) - 1
        start = self.layouts[first_item + segment].placed[table].offset + (row - first_rows[segment]) * row_bytes
        return RowLocation(first_item + segment, start, row_bytes)

    def around(self, row: RowLocation, place: ItemLocation) -> list[ChecksumBlock]:
        """The one or two blocks that hold a row. Their targets count from the first."""
        [run] = place.runs
        first = row.start // TABLE_BLOCK_BYTES
        blocks = []
        for index in range(first, (row.start + row.nbytes - 1) // TABLE_BLOCK_BYTES + 1):
            start = index * TABLE_BLOCK_BYTES
            nbytes = min(TABLE_BLOCK_BYTES, run.nbytes - start)
            number = self._first_numbers[row.item] + index
            target = (index - first) * TABLE_BLOCK_BYTES
            blocks.append(ChecksumBlock(row.item, number, run.file, run.offset + start, nbytes, target, nbytes, False))
        return blocks

    def at(self, item: int, place: ItemLocation) -> list[ChecksumBlock]:
        cuts = list(enumerate(self._cut(item, place.runs), self._first_numbers[item]))
        if not place.frames:
            return [
                ChecksumBlock(item, n, cut.file, cut.offset, cut.nbytes, cut.target, cut.nbytes, False)
                for n, cut in cuts
            ]
        sizes = memoryview(place.frames).cast("I")
        start = place.runs[0]
        offsets = itertools.accumulate(sizes, initial=start.offset)
        return [
            ChecksumBlock(item, n, start.file, offset, size, cut.target, cut.nbytes, True)
            for (n, cut), offset, size in zip(cuts, offsets, sizes, strict=False)
        ]
