"""A card's copy of the running sequences' KV state, for the layers that it runs.

The blocks in RAM stay the real ones: each pass writes its new state back to them before it counts. So the copy can be
dropped at any time, and the prefix cache, saved state and the CPU need to know nothing of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from colibri_client.gpu.device import Device
from colibri_client.runtime.batch import Span
from colibri_kernels.common.layout import KV_BLOCK, ceil_div


@dataclass
class _Copy:
    blocks: list[int] = field(default_factory=list)  # addresses
    table: int = 0  # the address of the block table
    listed: int = 0  # blocks in that table


class DeviceKV:
    def __init__(self, device: Device, start: int, stop: int, unwindowed: Sequence[tuple[int, int]] = ()) -> None:
        """The card's layers have the bytes of each block from `start` to `stop`.

        Of a block that a sequence's windows have passed, RAM may have only the `unwindowed` ranges.
        """
        clipped = [(max(start, first), min(stop, last)) for first, last in unwindowed]
        self._unwindowed = [(first, last) for first, last in clipped if first < last]
        self.block_bytes = stop - start
        self._device = device
        self._start = start
        self._copies: dict[int, _Copy] = {}  # by the number of their sequence

    @property
    def sequences(self) -> set[int]:
        return set(self._copies)

    def table_for(self, span: Span) -> int:
        """Make the copy reach to the end of this span, and return the address of its block table."""
        device = self._device
        copy = self._copies.setdefault(span.sequence.number, _Copy())
        computed = max(span.start, len(span.sequence.tokens))
        for number in range(len(copy.blocks), ceil_div(span.stop, KV_BLOCK)):
            address = device.allocate(self.block_bytes)
            if number < span.sequence.passed_blocks(span.start):  # to read its freed pages would allocate them again
                device.gpu.clear(address, self.block_bytes)
                for first, last in self._unwindowed:
                    device.gpu.upload(
                        address + first - self._start, int(span.sequence.table[number]) + first, last - first
                    )
            elif number * KV_BLOCK < computed:
                device.gpu.upload(address, int(span.sequence.table[number]) + self._start, self.block_bytes)
            else:
                device.gpu.clear(address, self.block_bytes)
            copy.blocks.append(address)  # last, so that Ctrl-C can't leave a block listed that has no contents
        if copy.listed < len(copy.blocks):
            table = device.allocate(8 * len(copy.blocks))
            if copy.table:
                device.free(copy.table)
            copy.table = table
            device.card.upload(table, np.array(copy.blocks) - self._start)  # ops count from the start of a whole block
            copy.listed = len(copy.blocks)
        return copy.table

    def write_back(self, span: Span) -> None:
        """Copy the whole blocks that this span touches. A small batch has a quicker way, in `recording.py`."""
        blocks = self._copies[span.sequence.number].blocks
        for number in range(span.start // KV_BLOCK, ceil_div(span.stop, KV_BLOCK)):
            self._device.gpu.download(int(span.sequence.table[number]) + self._start, blocks[number], self.block_bytes)
        self._device.gpu.wait()

    def drop(self, sequence: int) -> None:
        copy = self._copies.pop(sequence, _Copy())
        for address in filter(None, (*copy.blocks, copy.table)):
            self._device.free(address)
