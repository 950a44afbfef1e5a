"""One budget for all models: who gets a slot, and who loses one.

Heat is how often an expert was chosen lately. Recency alone fails here: layers come round in a cycle, so with a small
cache the least recently used expert is the very one needed next.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from colibrid.policy.slabs import EMPTY, Shelf, SizeClass

HALF_LIFE_TOKENS = 16
_DECAY = 0.5 ** (1 / HALF_LIFE_TOKENS)
# A slab changes class only for a clear gain, since all its experts go at once and its pages must be cleared.
_MOVE_PENALTY = 2

# A model that nobody is using gives way first: its experts, then its dense weights.
_IDLE_EXPERTS, _IDLE_DENSE, _IN_USE = range(3)


class Memory(Protocol):
    """Carries out the placement's decisions, in the order they come."""

    def evict(self, shelf: Shelf, expert: int) -> None: ...
    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None: ...
    def drop(self, shelf: Shelf) -> None: ...


class _Victim(NamedTuple):
    rank: int
    heat_per_byte: float
    shelf: Shelf
    size_class: SizeClass | None = None  # none for the whole shelf
    number: int = 0  # an expert if the class is the one that needs room, else a slab


class Placement:
    def __init__(self, budget_bytes: int, memory: Memory) -> None:
        self.budget_bytes = budget_bytes
        self.shelves: list[Shelf] = []
        self._memory = memory

    @property
    def used_bytes(self) -> int:
        return sum(shelf.used_bytes for shelf in self.shelves)

    @staticmethod
    def minimum_bytes(shelves: Sequence[Shelf]) -> int:
        """What these models need to run together. They can take turns with one slab."""
        return sum(shelf.fixed_bytes for shelf in shelves) + max(shelf.largest_slab_bytes for shelf in shelves)

    def admit(self, shelf: Shelf) -> bool:
        """Make room for a model's fixed part. False while held experts are in the way."""
        while self.used_bytes + shelf.fixed_bytes > self.budget_bytes:
            if not self._reclaim(None):
                return False
        self.shelves.append(shelf)
        return True

    def remove(self, shelf: Shelf) -> None:
        self.shelves.remove(shelf)
        self._memory.drop(shelf)

    def place(self, shelf: Shelf, expert: int) -> bool:
        """Give an expert a slot. False while held experts are in the way."""
        size_class = shelf.class_of(expert)
        while not size_class.free_slots:
            if self.used_bytes + size_class.slab_bytes <= self.budget_bytes:
                size_class.open_slab()
            elif not self._reclaim(size_class):
                return False
        shelf.occupy(expert)
        # Its use is reported later, and it shouldn't be first to go meanwhile.
        shelf.heat[expert] = max(shelf.heat[expert], 1)
        return True

    def learn(self, shelf: Shelf, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        """Choices count as if spread evenly over their tokens, so a long prompt weighs no more than a long answer."""
        remaining = _DECAY**tokens
        for each in self.shelves:
            each.heat *= remaining
        shelf.heat[list(experts)] += np.minimum(counts, tokens) * ((1 - remaining) / (1 - _DECAY) / tokens)

    def _victims(self, needy: SizeClass | None) -> Iterator[_Victim]:
        for shelf in self.shelves:
            if not shelf.users and shelf.used_bytes == shelf.fixed_bytes:
                yield _Victim(_IDLE_DENSE, 0, shelf)
            rank = _IN_USE if shelf.users else _IDLE_EXPERTS
            for size_class in shelf.classes:
                occupants = size_class.occupants
                heat = np.where(
                    (shelf.holds[occupants] > 0) | ~size_class.is_open[:, None], np.inf, shelf.heat[occupants]
                )
                if size_class is needy:
                    coldest, number = heat.min() / size_class.slot_bytes, occupants.flat[heat.argmin()]
                else:
                    heat = heat.sum(axis=1)
                    coldest, number = heat.min() * _MOVE_PENALTY / size_class.slab_bytes, heat.argmin()
                if coldest < np.inf:
                    yield _Victim(rank, coldest, shelf, size_class, int(number))

    def _reclaim(self, needy: SizeClass | None) -> bool:
        victim = min(self._victims(needy), key=lambda each: each[:2], default=None)
        if victim is None:
            return False
        _, _, shelf, size_class, number = victim
        if size_class is None:
            self.remove(shelf)
        elif size_class is needy:
            self._evict(shelf, number)
        else:
            for expert in size_class.occupants[number].tolist():
                if expert != EMPTY:
                    self._evict(shelf, expert)
            size_class.close_slab(number)
            self._memory.free(shelf, size_class.slab_offset(number), size_class.slab_bytes)
        return True

    def _evict(self, shelf: Shelf, expert: int) -> None:
        self._memory.evict(shelf, expert)
        shelf.vacate(expert)

    def audit(self) -> None:
        assert self.used_bytes <= self.budget_bytes, "the budget is exceeded"
        for shelf in self.shelves:
            shelf.audit()
