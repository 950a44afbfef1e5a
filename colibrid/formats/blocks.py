"""Each expert is cut into blocks: the unit that is checksummed, compressed, and shared between drives.

The dense weights are cut the same way. They and the experts are the model's *items*, numbered with the dense one last.
Stored checksums and frames depend on where the cuts fall, so that is part of the formats.
"""

import itertools
from typing import NamedTuple

from colibrid.errors import ColibriError
from colibrid.formats.manifest import Manifest
from colibrid.formats.runs import Run, lay_out, split
from colibrid.protocol import PAGE_BYTES
from colibrid.sizes import MIB, round_up

# Enough blocks to share finely between drives, and none so small that reading it alone is slow.
BLOCKS_PER_ITEM, SMALLEST_BLOCK_BYTES, LARGEST_BLOCK_BYTES = 16, MIB // 8, MIB


class Place(NamedTuple):
    """Where one folder keeps an item."""

    runs: list[Run]  # if it has frames, they follow one another from the start of the first run
    frames: bytes = b""


class Block(NamedTuple):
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


class Blocks:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.dense = len(manifest.experts)
        self.layouts = [*(lay_out(expert.matrices) for expert in manifest.experts), lay_out(manifest.dense)]
        counts = (sum(-(-run.nbytes // block_bytes_for(layout.end)) for run in layout.runs) for layout in self.layouts)
        self._first_numbers = [0, *itertools.accumulate(counts)]
        self.count = self._first_numbers[-1]
        self.checksum_bytes = 8 * self.count
        self.largest_expert_block_bytes = block_bytes_for(max(layout.end for layout in self.layouts[:-1]))

    def first_number(self, item: int) -> int:
        return self._first_numbers[item]

    def count_in(self, item: int) -> int:
        return self._first_numbers[item + 1] - self._first_numbers[item]

    def name(self, item: int) -> str:
        if item == self.dense:
            return "the dense weights"
        return f"expert {self.manifest.experts[item].index} of layer {self.manifest.experts[item].layer}"

    def place(self, item: int, runs: list[Run], frames: bytes) -> Place:
        if frames and len(frames) != 4 * self.count_in(item):
            raise ColibriError(f"{runs[0].file} is damaged: its header miscounts the frames of {self.name(item)}")
        return Place(runs, frames)

    def own_places(self) -> dict[int, Place]:
        frames = [*(expert.frames for expert in self.manifest.experts), b""]
        return {item: self.place(item, layout.runs, frames[item]) for item, layout in enumerate(self.layouts)}

    def at(self, item: int, place: Place) -> list[Block]:
        cuts = list(enumerate(split(place.runs, block_bytes_for(self.layouts[item].end)), self._first_numbers[item]))
        if not place.frames:
            return [Block(item, n, cut.file, cut.offset, cut.nbytes, cut.target, cut.nbytes, False) for n, cut in cuts]
        sizes, start = memoryview(place.frames).cast("I"), place.runs[0]
        offsets = itertools.accumulate(sizes, initial=start.offset)
        return [
            Block(item, n, start.file, offset, size, cut.target, cut.nbytes, True)
            for (n, cut), offset, size in zip(cuts, offsets, sizes, strict=False)
        ]
