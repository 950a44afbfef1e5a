"""One budget for all models: who gets a slot, and who loses one."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from colibrid.policy.heat import Rates
from colibrid.policy.slabs import Shelf, SizeClass

# Pins take this much of the cache at most, so that an old history can't starve the present conversation.
PINNED_SHARE = 0.25
SHORT_CONVERSATION_TOKENS = 256
_TOKENS_BETWEEN_PINNINGS = 16
_ACTIVITY_HALF_LIFE_TOKENS, _STEADY_HALF_LIFE_TOKENS = 16, 4096
# A slab changes class only for a clear gain, since all its experts go at once and its pages must be cleared.
_MOVE_PENALTY = 2
# Added to the worth of pinned and expected experts. It is above any urgency, so they go last.
_KEPT = 1e6


class Reach(IntEnum):
    """What may give way to an expert, in the order in which it does."""

    FREE_MEMORY = 0  # and copies of what is in VRAM
    IDLE_EXPERTS = 1  # of models that nobody is using
    IDLE_MODELS = 2
    UNPINNED = 3
    ANYTHING = 4  # that isn't held


class Memory(Protocol):
    """Carries out the placement's decisions, in the order they come."""

    def evict(self, shelf: Shelf, expert: int) -> None: ...
    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None: ...
    def drop(self, shelf: Shelf) -> None: ...


class KV(Protocol):
    """The KV state that shares the budget."""

    used_bytes: int

    @property
    def live_bytes(self) -> int: ...
    @property
    def idle_bytes(self) -> int: ...
    @property
    def spare_bytes(self) -> int: ...  # of the idle ones, those that are worth less than any expert
    def shed(self) -> bool: ...


class _NoKV:
    used_bytes = live_bytes = idle_bytes = spare_bytes = 0

    def shed(self) -> bool:
        return False


class Victim(NamedTuple):
    reach: Reach
    worth_per_byte: float
    shelf: Shelf
    size_class: SizeClass | None = None  # none for the whole shelf
    number: int = 0  # an expert if the class is the one that needs room, else a slab


class Placement:
    def __init__(self, budget_bytes: int, memory: Memory, kv: KV | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.shelves: list[Shelf] = []
        self.kv, self._memory = kv or _NoKV(), memory
        self._worths: dict[Shelf, Rates] = {}  # good until the next lesson
        self._tokens_to_pinning = 0.0

    @property
    def used_bytes(self) -> int:
        return self.kv.used_bytes + sum(shelf.used_bytes for shelf in self.shelves)

    @property
    def cache_bytes(self) -> int:
        """What the models and conversations in use leave for experts."""
        return self.budget_bytes - self.kv.live_bytes - sum(shelf.fixed_bytes for shelf in self.shelves if shelf.users)

    @staticmethod
    def weight_bytes(shelves: Sequence[Shelf]) -> int:
        """What these models' weights need together. They can take turns with one slab."""
        slab_bytes = max((shelf.largest_slab_bytes for shelf in shelves), default=0)
        return sum(shelf.fixed_bytes for shelf in shelves) + slab_bytes

    @staticmethod
    def minimum_bytes(shelves: Sequence[Shelf], live_kv_bytes: int = 0) -> int:
        """With room for one more short conversation."""
        short = SHORT_CONVERSATION_TOKENS * max(shelf.kv_token_bytes for shelf in shelves)
        return Placement.weight_bytes(shelves) + live_kv_bytes + short

    def make_room(self, nbytes: int) -> bool:
        """For what can't be evicted. False while held experts are in the way."""
        while self.used_bytes + nbytes > self.budget_bytes:
            if not ((self.kv.spare_bytes and self.kv.shed()) or self._reclaim(None, Reach.ANYTHING) or self.kv.shed()):
                return False
        return True

    def admit(self, shelf: Shelf) -> bool:
        if not self.make_room(shelf.fixed_bytes):
            return False
        self.shelves.append(shelf)
        self.pin()
        return True

    def remove(self, shelf: Shelf) -> None:
        self.shelves.remove(shelf)
        self._worths.pop(shelf, None)
        self._memory.drop(shelf)

    def place(self, shelf: Shelf, expert: int, reach: Reach = Reach.ANYTHING) -> bool:
        """Give an expert a slot. False while held experts, or those out of reach, are in the way."""
        size_class = shelf.class_of(expert)
        while not size_class.free_slots:
            lacking = self.used_bytes + size_class.slab_bytes - self.budget_bytes
            if lacking <= 0 and not size_class.is_open.all():
                size_class.open_slab()
            elif reach >= Reach.UNPINNED and 0 < lacking <= self.kv.spare_bytes:
                self.kv.shed()
            elif not self._reclaim(size_class, reach):
                # With a slab of its own it has only to wait. Without one it might wait for ever.
                if reach < Reach.ANYTHING or size_class.is_open.any() or not 0 < lacking <= self.kv.idle_bytes:
                    return False
                self.kv.shed()
        shelf.occupy(expert)
        return True

    def empty(self, shelf: Shelf) -> None:
        """Give back every slab of a model that has no held expert in it."""
        for size_class in shelf.classes:
            is_idle = size_class.is_open & ~shelf.holds[size_class.occupants].any(axis=1)
            for slab in np.flatnonzero(is_idle).tolist():
                self._close(shelf, size_class, slab)

    def learn(self, shelf: Shelf, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        """Of `tokens` tokens, `counts[i]` chose `experts[i]`, in some layers or in all."""
        passed = tokens * shelf.heat.learn(tokens, experts, counts)
        remaining = 0.5 ** (passed / _ACTIVITY_HALF_LIFE_TOKENS)
        steady = 0.5 ** (passed / _STEADY_HALF_LIFE_TOKENS)
        for each in self.shelves:
            each.steady_activity = each.steady_activity * steady + (1 - steady) * (each is shelf)
            each.activity = max(1e-9, each.activity * remaining + (1 - remaining) * (each is shelf))
        self._worths.clear()
        self._tokens_to_pinning -= passed
        if self._tokens_to_pinning <= 0:
            self.pin()

    def expect(self, shelf: Shelf, experts: Sequence[int]) -> None:
        shelf.heat.expect(experts)
        self._worths.pop(shelf, None)

    def pin(self) -> None:
        """Busy models get the larger shares, and each pins its favourites."""
        self._tokens_to_pinning = _TOKENS_BETWEEN_PINNINGS
        self._worths.clear()
        room_bytes = self.budget_bytes - self.kv.live_bytes - sum(shelf.fixed_bytes for shelf in self.shelves)
        activity = sum(shelf.activity for shelf in self.shelves)
        for shelf in self.shelves:
            favourites, quota = shelf.heat.favourites(), room_bytes * PINNED_SHARE * shelf.activity / activity
            favourites = favourites[~shelf.is_spare[favourites]]
            shelf.is_pinned.fill(False)
            shelf.is_pinned[favourites[shelf.slot_bytes[favourites].cumsum() <= quota]] = True

    def _worth(self, shelf: Shelf) -> Rates:
        if shelf not in self._worths:
            is_kept = shelf.is_pinned | shelf.heat.is_expected
            worth = np.where(shelf.is_spare, 0, shelf.heat.urgency() * shelf.activity + _KEPT * is_kept)
            self._worths[shelf] = np.append(worth, (0, 0))  # for QUARANTINED and EMPTY
        return self._worths[shelf]

    def _victims(self, needy: SizeClass | None) -> Iterator[Victim]:
        for shelf in self.shelves:
            if not shelf.users and shelf.used_bytes == shelf.fixed_bytes:
                yield Victim(Reach.IDLE_MODELS, 0, shelf)
            for size_class in shelf.classes:
                occupants = size_class.occupants
                is_barred = (shelf.holds[occupants] > 0) | ~size_class.is_open[:, None]
                worth = np.where(is_barred, np.inf, self._worth(shelf)[occupants])
                if size_class is needy:
                    least, number, nbytes = worth.min(), occupants.flat[worth.argmin()], size_class.slot_bytes
                else:
                    worth = worth.sum(axis=1)
                    least, number, nbytes = worth.min(), worth.argmin(), size_class.slab_bytes // _MOVE_PENALTY
                if least < np.inf:
                    in_use = Reach.UNPINNED if least < _KEPT else Reach.ANYTHING
                    reach = Reach.FREE_MEMORY if not least else in_use if shelf.users else Reach.IDLE_EXPERTS
                    yield Victim(reach, least / nbytes, shelf, size_class, int(number))

    def _reclaim(self, needy: SizeClass | None, reach: Reach) -> bool:
        victim = min(self._victims(needy), key=lambda each: each[:2], default=None)
        if victim is None or victim.reach > reach:
            return False
        self._give_way(victim, needy)
        return True

    def _give_way(self, victim: Victim, needy: SizeClass | None) -> None:
        _, _, shelf, size_class, number = victim
        if size_class is None:
            self.remove(shelf)
        elif size_class is needy:
            self._evict(shelf, number)
        else:
            self._close(shelf, size_class, number)

    def _close(self, shelf: Shelf, size_class: SizeClass, slab: int) -> None:
        for expert in size_class.occupants[slab].tolist():
            if expert >= 0:
                self._evict(shelf, expert)
        size_class.close_slab(slab)
        self._memory.free(shelf, size_class.slab_offset(slab), size_class.slab_bytes)

    def _evict(self, shelf: Shelf, expert: int) -> None:
        self._memory.evict(shelf, expert)
        shelf.vacate(expert)

    def audit(self) -> None:
        assert self.used_bytes <= self.budget_bytes, "the budget is exceeded"
        for shelf in self.shelves:
            shelf.audit()
