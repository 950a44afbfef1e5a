"""Which experts go to VRAM. It is the placement's policy, with a longer view.

No miss waits for VRAM, so it is filled in the background, and an expert comes in only for a clear gain: the one that
it pushes out may be nowhere else but on disk.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibrid.policy.heat import Rates
from colibrid.policy.placement import Placement, Reach, Victim
from colibrid.policy.slabs import Shelf, SizeClass

MARGIN = 1.25  # times as hot as what it replaces


class VramShelf(Shelf):
    """Follows a model's shelf in RAM, whose heat it shares. `slot_sizes` is 0 for experts that can't come."""

    def __init__(self, home: Shelf, slot_sizes: Sequence[int], bay_bytes: int) -> None:
        largest = max(slot_sizes)
        super().__init__(0, [size or largest for size in slot_sizes], 1, slab_bytes=bay_bytes)
        self.home, self.heat, self.may_come = home, home.heat, np.array(slot_sizes) > 0
        self.is_paused = False  # while its drive is in trouble


class _Move(NamedTuple):
    rank: tuple[bool, bool, float]
    shelf: VramShelf
    expert: int
    victim: Victim | None = None


class Promotion(Placement):
    def _worth(self, shelf: Shelf) -> Rates:
        if shelf not in self._worths:
            self._worths[shelf] = np.append(shelf.heat.steady_rates() * shelf.activity, (0, 0))
        return self._worths[shelf]

    def promote(self) -> tuple[VramShelf, int] | None:
        """Give a slot to the expert that most deserves one, if any does."""
        shelves = [shelf for shelf in self.shelves if isinstance(shelf, VramShelf)]
        for shelf in shelves:
            shelf.users, shelf.activity = shelf.home.users, shelf.home.steady_activity
        self._worths.clear()
        moves = (self._best_move(shelf, size_class) for shelf in shelves for size_class in shelf.classes)
        move = max(filter(None, moves), key=lambda each: each.rank, default=None)
        if move is None:
            return None
        if move.victim:
            self._give_way(move.victim, move.shelf.class_of(move.expert))
        self.place(move.shelf, move.expert, Reach.FREE_MEMORY)
        return move.shelf, move.expert

    def _best_move(self, shelf: VramShelf, size_class: SizeClass) -> _Move | None:
        [absent] = np.nonzero(shelf.may_come & (shelf.slots < 0) & (shelf.slot_bytes == size_class.slot_bytes))
        if shelf.is_paused or not len(absent):
            return None
        worths = self._worth(shelf)[absent]
        # A new slab is filled before it is judged, or it would be lost again for being empty.
        rank = (bool(size_class.free_slots), shelf.users > 0, worths.max() / size_class.slot_bytes)
        move = _Move(rank, shelf, int(absent[worths.argmax()]))
        if size_class.free_slots or self.used_bytes + size_class.slab_bytes <= self.budget_bytes:
            return move
        # What a whole slab would hold is set against a whole slab, whose worth has a penalty in it already.
        slabful = np.sort(worths)[-size_class.slots_per_slab :].sum() / size_class.slab_bytes
        for victim in sorted(self._victims(size_class), key=lambda each: each[:2]):
            worth = rank[2] / MARGIN if victim.size_class is size_class else slabful
            if victim.size_class and (shelf.users > 0, worth) > (victim.shelf.users > 0, victim.worth_per_byte):
                return move._replace(victim=victim)
        return None
