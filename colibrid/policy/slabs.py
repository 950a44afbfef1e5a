"""One model's expert cache: which slot holds which expert.

It is a slab allocator. Experts of one size share a size class, which grows and shrinks by slabs. A slab is a whole
number of huge pages, cut into slots.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibrid.common.sizes import MIB, round_up
from colibrid.ipc.protocol import KV_BLOCK_TOKENS, STATE_SLOTS
from colibrid.policy.heat import Heat

HUGE_PAGE_BYTES = 2 * MIB
# A slot holds an expert's number, or one of these. A quarantined one may still be written by a read that hangs.
EMPTY = -1
QUARANTINED = -2
# Slots that differ by less than this share a class, so that a file's alignment doesn't split one.
_SIMILAR_BYTES = 64 * 1024


def slab_bytes_for(slot_bytes: int) -> int:
    """The smallest slab that wastes at most a sixteenth of itself, or a sixty-fourth for slots of 16 MiB and more."""
    size = round_up(slot_bytes, HUGE_PAGE_BYTES)
    parts = 16 if slot_bytes < 16 * MIB else 64
    while size % slot_bytes > size // parts:
        size += HUGE_PAGE_BYTES
    return size


class SizeClass:
    def __init__(self, start: int, slot_bytes: int, experts: int, slab_bytes: int = 0) -> None:
        self.start = start
        self.slot_bytes = slot_bytes
        self.slab_bytes = slab_bytes or min(slab_bytes_for(slot_bytes), round_up(experts * slot_bytes, HUGE_PAGE_BYTES))
        self.slots_per_slab = min(experts, self.slab_bytes // slot_bytes)
        slabs = -(-experts // self.slots_per_slab) + 1  # one to spare, for slots in quarantine
        self.end = start + slabs * self.slab_bytes
        self.occupants = np.full((slabs, self.slots_per_slab), EMPTY)
        self.occupant_of = self.occupants.ravel().data  # by slot
        self.is_open = np.zeros(slabs, bool)
        self.used_bytes = 0
        self.free_slots: list[int] = []

    def slab_offset(self, slab: int) -> int:
        return self.start + slab * self.slab_bytes

    def slot_offset(self, slot: int) -> int:
        slab, within = divmod(slot, self.slots_per_slab)
        return self.slab_offset(slab) + within * self.slot_bytes

    def open_slab(self) -> None:
        slab = int(self.is_open.argmin())
        self.is_open[slab] = True
        self.used_bytes += self.slab_bytes
        self.free_slots += reversed(range(slab * self.slots_per_slab, (slab + 1) * self.slots_per_slab))

    def close_slab(self, slab: int) -> None:
        self.is_open[slab] = False
        self.used_bytes -= self.slab_bytes
        self.free_slots = [slot for slot in self.free_slots if slot // self.slots_per_slab != slab]

    def free(self, slot: int) -> None:
        self.occupant_of[slot] = EMPTY
        self.free_slots.append(slot)


class ExpertCache:
    """`fixed_bytes` is what a model needs before its first expert: version table, dense weights and read buffers."""

    def __init__(
        self,
        fixed_bytes: int,
        expert_bytes: Sequence[int],
        layers: int,
        kv_token_bytes: int = 0,
        slab_bytes: int = 0,
        recurrent_bytes: int = 0,
    ) -> None:
        self.recurrent_bytes = recurrent_bytes
        self.kv_token_bytes = kv_token_bytes
        self.fixed_bytes = round_up(fixed_bytes, HUGE_PAGE_BYTES)
        self.classes: list[SizeClass] = []
        sizes = np.array(expert_bytes)
        class_numbers = np.full(len(sizes), EMPTY)
        while (unsorted := class_numbers == EMPTY).any():
            largest = int(sizes[unsorted].max())
            members = unsorted & (sizes > largest - _SIMILAR_BYTES)
            class_numbers[members] = len(self.classes)
            self.classes.append(SizeClass(self.end, largest, int(members.sum()), slab_bytes))
        self.slots = np.full(len(sizes), EMPTY)
        self._slots = self.slots.data  # One value is far quicker to get this way than through NumPy.
        self.slot_bytes = np.array([each.slot_bytes for each in self.classes], np.int64)[class_numbers]
        self._class_of: list[SizeClass] = [self.classes[number] for number in class_numbers.tolist()]
        self.heat = Heat(layers, len(sizes))
        self.is_pinned = np.zeros(len(sizes), bool)
        # Lease counts. With two extra entries, the index QUARANTINED reads as leased and the index EMPTY as not.
        self.leases = np.zeros(len(sizes) + 2, np.int64)
        self.leases_of = self.leases.data  # the same, for one expert at a time
        self.leases[QUARANTINED] = 1
        self.is_in_vram = np.zeros(len(sizes), bool)
        self.users = 0  # attached clients
        self.users_without_vram = 0
        self.activity = 1.0  # this model's share of the latest tokens
        self.steady_activity = 1.0  # and of the last few thousand

    def sequence_bytes(self, tokens: int) -> int:
        """The least that a sequence of this length needs. A slot of recurrent state has room for a KV block too."""
        slot_bytes = self.recurrent_bytes + KV_BLOCK_TOKENS * self.kv_token_bytes if self.recurrent_bytes else 0
        return tokens * self.kv_token_bytes + STATE_SLOTS * slot_bytes

    @property
    def is_redundant(self) -> NDArray[np.bool_]:
        """The experts that need no copy in RAM, because every client reads them from VRAM."""
        return self.is_in_vram & (not self.users_without_vram)

    @property
    def end(self) -> int:
        return self.classes[-1].end if self.classes else self.fixed_bytes

    @property
    def largest_slab_bytes(self) -> int:
        return max((size_class.slab_bytes for size_class in self.classes), default=0)

    @property
    def used_bytes(self) -> int:
        return self.fixed_bytes + sum(size_class.used_bytes for size_class in self.classes)

    @property
    def full_bytes(self) -> int:
        """What it would use with every expert in it. A size class has one slab to spare."""
        return self.end - sum(size_class.slab_bytes for size_class in self.classes)

    def class_of(self, expert: int) -> SizeClass:
        return self._class_of[expert]

    def has_slot(self, expert: int) -> bool:
        return self._slots[expert] != EMPTY

    def offset(self, expert: int) -> int:
        return self.class_of(expert).slot_offset(self._slots[expert])

    def occupy(self, expert: int) -> None:
        size_class = self.class_of(expert)
        slot = size_class.free_slots.pop()
        self._slots[expert] = slot
        size_class.occupant_of[slot] = expert

    def vacate(self, expert: int) -> None:
        self.class_of(expert).free(self.quarantine(expert))

    def quarantine(self, expert: int) -> int:
        """Take the expert out of its slot, and return the slot. It stays unused until `SizeClass.free` is called."""
        slot = self._slots[expert]
        self.class_of(expert).occupant_of[slot] = QUARANTINED
        self._slots[expert] = EMPTY
        return slot

    def audit(self) -> None:
        for size_class in self.classes:
            occupants = size_class.occupants.ravel()
            taken = np.flatnonzero(occupants != EMPTY)
            open_slots = np.flatnonzero(size_class.is_open.repeat(size_class.slots_per_slab))
            assert size_class.used_bytes == size_class.is_open.sum() * size_class.slab_bytes, "a slab is miscounted"
            assert sorted([*taken, *size_class.free_slots]) == list(open_slots), "a slot is lost or doubled"
            filled = np.flatnonzero(occupants >= 0)
            assert (self.slots[occupants[filled]] == filled).all(), "an expert and its slot disagree"
        placed = sum(int((size_class.occupants >= 0).sum()) for size_class in self.classes)
        assert placed == (self.slots != EMPTY).sum(), "an expert has a slot that isn't its own"
        assert (self.leases >= 0).all(), "a lease was released twice"
