"""Each expert is cut into blocks: the unit that is checksummed, compressed, and shared between drives.

The dense weights are cut the same way. They and the experts are the model's *items*, numbered with the dense one last.
Stored checksums and frames depend on where the cuts fall, so that is part of the formats.
"""

import itertools
from typing import NamedTuple

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.common.sizes import MIB, round_up
from colibrid.formats.checksums import BlockChecksums, Words
from colibrid.formats.manifest import Manifest
from colibrid.formats.runs import Run, is_added, lay_out, split
from colibrid.ipc.protocol import PAGE_BYTES

# Enough blocks to share finely between drives, and none so small that reading it alone is slow.
BLOCKS_PER_ITEM = 16
SMALLEST_BLOCK_BYTES = MIB // 8
LARGEST_BLOCK_BYTES = MIB
INDEXER_BLOCK_BYTES = MIB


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


def block_bytes_for(item_bytes: int) -> int:
    even = round_up(-(-item_bytes // BLOCKS_PER_ITEM), PAGE_BYTES)
    return min(max(even, SMALLEST_BLOCK_BYTES), LARGEST_BLOCK_BYTES)


def _own_bytes(runs: list[Run]) -> int:
    return sum(round_up(run.nbytes, PAGE_BYTES) for run in runs if not is_added(run.file))


class Blocks:
    """How one model's items are cut into blocks, and those blocks' checksums."""

    def __init__(self, manifest: Manifest, checksums: BlockChecksums | None = None) -> None:
        """Without `checksums`, it has a converted model's own, or else none yet."""
        self.manifest = manifest
        self.dense = len(manifest.experts)  # the item number of the dense weights
        self.layouts = [*(lay_out(expert.matrices) for expert in manifest.experts), lay_out(manifest.dense)]
        self._block_bytes = [block_bytes_for(layout.end) for layout in self.layouts[:-1]]
        self.largest_expert_block_bytes = max(self._block_bytes, default=0)
        self._block_bytes.append(block_bytes_for(_own_bytes(self.layouts[-1].runs)))
        counts = (
            sum(-(-run.nbytes // self._step(item, run)) for run in layout.runs)
            for item, layout in enumerate(self.layouts)
        )
        self._first_numbers = [0, *itertools.accumulate(counts)]
        # An added indexer's blocks come after these, and its file brings their checksums.
        self.own_count = self._first_numbers[-1] - len(manifest.indexer_checksums)
        self.checksum_bytes = 8 * self.own_count
        self.checksums = checksums or BlockChecksums(manifest.checksums or bytes(self.checksum_bytes))

    def _step(self, item: int, run: Run) -> int:
        return INDEXER_BLOCK_BYTES if is_added(run.file) else self._block_bytes[item]

    def _cut(self, item: int, runs: list[Run]) -> list[Run]:
        return [cut for run in runs for cut in split([run], self._step(item, run))]

    def checksum_of(self, number: int) -> int:
        if number >= self.own_count:
            return self.manifest.indexer_checksums[number - self.own_count]
        return self.checksums[number]

    def keys(self) -> Words:
        """For each of the model's own blocks, a hash of where it lies."""
        cuts = (cut for item, layout in enumerate(self.layouts) for cut in self._cut(item, layout.runs))
        places = (f"{cut.file} {cut.offset} {cut.nbytes}" for cut in cuts)
        return np.fromiter((checksum(place.encode()) for place in places), "<u8", self.own_count)

    def first_number(self, item: int) -> int:
        return self._first_numbers[item]

    def count_in(self, item: int) -> int:
        return self._first_numbers[item + 1] - self._first_numbers[item]

    def name(self, item: int) -> str:
        if item == self.dense:
            return "the dense weights"
        return f"expert {self.manifest.experts[item].index} of layer {self.manifest.experts[item].layer}"

    def place(self, item: int, runs: list[Run], frames: bytes) -> ItemLocation:
        if frames and len(frames) != 4 * self.count_in(item):
            raise ColibriError(f"{runs[0].file} is damaged: its header miscounts the frames of {self.name(item)}")
        return ItemLocation(runs, frames)

    def own_places(self) -> dict[int, ItemLocation]:
        frames = [*(expert.frames for expert in self.manifest.experts), b""]
        return {item: self.place(item, layout.runs, frames[item]) for item, layout in enumerate(self.layouts)}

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
