"""One model's share of the cache: which slot holds which expert.

Experts of one size share a class. A class grows and shrinks by slabs, which are whole huge pages cut into slots.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibrid.sizes import MIB, round_up

HUGE_PAGE_BYTES = 2 * MIB
EMPTY = -1
# Slots that differ by less than this share a class, so that a file's alignment doesn't split one.
_SIMILAR_BYTES = 64 * 1024


def slab_bytes_for(slot_bytes: int) -> int:
    """The smallest slab that wastes no more than a sixteenth."""
    size = round_up(slot_bytes, HUGE_PAGE_BYTES)
    while size % slot_bytes > size // 16:
        size += HUGE_PAGE_BYTES
    return size


class SizeClass:
    def __init__(self, start: int, slot_bytes: int, experts: int) -> None:
        self.start, self.slot_bytes = start, slot_bytes
        self.slab_bytes = min(slab_bytes_for(slot_bytes), round_up(experts * slot_bytes, HUGE_PAGE_BYTES))
        self.slots_per_slab = min(experts, self.slab_bytes // slot_bytes)
        slabs = -(-experts // self.slots_per_slab)
        self.end = start + slabs * self.slab_bytes
        self.occupants = np.full((slabs, self.slots_per_slab), EMPTY)
        self.is_open = np.zeros(slabs, bool)
        self.free_slots: list[int] = []

    def slab_offset(self, slab: int) -> int:
        return self.start + slab * self.slab_bytes

    def slot_offset(self, slot: int) -> int:
        slab, within = divmod(slot, self.slots_per_slab)
        return self.slab_offset(slab) + within * self.slot_bytes

    def open_slab(self) -> None:
        slab = int(self.is_open.argmin())
        self.is_open[slab] = True
        self.free_slots += reversed(range(slab * self.slots_per_slab, (slab + 1) * self.slots_per_slab))

    def close_slab(self, slab: int) -> None:
        self.is_open[slab] = False
        self.free_slots = [slot for slot in self.free_slots if slot // self.slots_per_slab != slab]

    @property
    def used_bytes(self) -> int:
        return int(self.is_open.sum()) * self.slab_bytes


class Shelf:
    """`fixed_bytes` is what a model needs before its first expert: the version table and the dense weights."""

    def __init__(self, fixed_bytes: int, expert_bytes: Sequence[int]) -> None:
        self.fixed_bytes = round_up(fixed_bytes, HUGE_PAGE_BYTES)
        self.classes: list[SizeClass] = []
        sizes = np.array(expert_bytes)
        self._class_numbers = np.full(len(sizes), EMPTY)
        while (unsorted := self._class_numbers == EMPTY).any():
            largest = int(sizes[unsorted].max())
            members = unsorted & (sizes > largest - _SIMILAR_BYTES)
            self._class_numbers[members] = len(self.classes)
            self.classes.append(SizeClass(self.end, largest, int(members.sum())))
        self.slots = np.full(len(sizes), EMPTY)
        # One more than there are experts, and always 0 there, so that EMPTY indexes a cold and unheld one.
        self.heat: NDArray[np.float64] = np.zeros(len(sizes) + 1)
        self.holds = np.zeros(len(sizes) + 1, np.int64)
        self.users = 0

    @property
    def end(self) -> int:
        return self.classes[-1].end if self.classes else self.fixed_bytes

    @property
    def largest_slab_bytes(self) -> int:
        return max(size_class.slab_bytes for size_class in self.classes)

    @property
    def used_bytes(self) -> int:
        return self.fixed_bytes + sum(size_class.used_bytes for size_class in self.classes)

    def class_of(self, expert: int) -> SizeClass:
        return self.classes[int(self._class_numbers[expert])]

    def has_slot(self, expert: int) -> bool:
        return bool(self.slots[expert] != EMPTY)

    def offset(self, expert: int) -> int:
        return self.class_of(expert).slot_offset(int(self.slots[expert]))

    def slab_range(self, expert: int) -> tuple[int, int]:
        size_class = self.class_of(expert)
        return size_class.slab_offset(int(self.slots[expert]) // size_class.slots_per_slab), size_class.slab_bytes

    def occupy(self, expert: int) -> None:
        size_class = self.class_of(expert)
        self.slots[expert] = slot = size_class.free_slots.pop()
        size_class.occupants.flat[slot] = expert

    def vacate(self, expert: int) -> None:
        size_class, slot = self.class_of(expert), int(self.slots[expert])
        size_class.occupants.flat[slot] = self.slots[expert] = EMPTY
        size_class.free_slots.append(slot)

    def audit(self) -> None:
        for size_class in self.classes:
            occupants = size_class.occupants.ravel()
            taken = np.flatnonzero(occupants != EMPTY)
            open_slots = np.flatnonzero(size_class.is_open.repeat(size_class.slots_per_slab))
            assert sorted([*taken, *size_class.free_slots]) == list(open_slots), "a slot is lost or doubled"
            assert (self.slots[occupants[taken]] == taken).all(), "an expert and its slot disagree"
        placed = sum(int((size_class.occupants != EMPTY).sum()) for size_class in self.classes)
        assert placed == (self.slots != EMPTY).sum(), "an expert has a slot that isn't its own"
        assert (self.holds >= 0).all(), "a hold was released twice"
