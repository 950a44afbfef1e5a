"""One budget for all models: who gets a slot, and who loses one."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from colibrid.policy.heat import Rates
from colibrid.policy.slabs import ExpertCache, SizeClass

# Pins take this much of the cache at most, so that an old history can't starve the present conversation.
PINNED_SHARE = 0.25
SHORT_CONVERSATION_TOKENS = 256
_TOKENS_BETWEEN_PINNINGS = 16
_ACTIVITY_HALF_LIFE_TOKENS, _STEADY_HALF_LIFE_TOKENS = 16, 4096
# A slab changes class only for a clear gain, since all its experts go at once and its pages must be cleared.
_MOVE_PENALTY = 2
# Added to the worth of pinned and expected experts. It is above any urgency, so they go last.
_KEEP_BONUS = 1e6


class EvictionLevel(IntEnum):
    """What may give way to an expert, in the order in which it does."""

    FREE_MEMORY = 0  # and copies of what is in VRAM
    IDLE_EXPERTS = 1  # of models that nobody is using
    IDLE_MODELS = 2
    UNPINNED = 3
    ANYTHING = 4  # that isn't held


class MemoryBackend(Protocol):
    """Carries out the placement's decisions, in the order they come."""

    def evict(self, cache: ExpertCache, expert: int) -> None: ...
    def free(self, cache: ExpertCache, offset: int, nbytes: int) -> None: ...
    def drop(self, cache: ExpertCache) -> None: ...


class KVPool(Protocol):
    """The KV state that shares the budget."""

    used_bytes: int

    @property
    def live_bytes(self) -> int: ...
    @property
    def idle_bytes(self) -> int: ...
    @property
    def spare_bytes(self) -> int: ...  # of the idle ones, those that are worth less than any expert
    def evict_idle(self) -> bool: ...


class _NoKV:
    used_bytes = live_bytes = idle_bytes = spare_bytes = 0

    def evict_idle(self) -> bool:
        return False


class Victim(NamedTuple):
    level: EvictionLevel
    score_per_byte: float
    cache: ExpertCache
    size_class: SizeClass | None = None  # none for the whole shelf
    number: int = 0  # an expert if the class is the one that needs room, else a slab


class Placement:
    def __init__(self, budget_bytes: int, memory: MemoryBackend, kv: KVPool | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.caches: list[ExpertCache] = []
        self.kv, self._memory = kv or _NoKV(), memory
        self._scores: dict[ExpertCache, Rates] = {}  # good until the next lesson
        self._tokens_to_pinning = 0.0

    @property
    def used_bytes(self) -> int:
        return self.kv.used_bytes + sum(cache.used_bytes for cache in self.caches)

    @property
    def cache_bytes(self) -> int:
        """What the models and conversations in use leave for experts."""
        return self.budget_bytes - self.kv.live_bytes - sum(cache.fixed_bytes for cache in self.caches if cache.users)

    @staticmethod
    def weight_bytes(caches: Sequence[ExpertCache]) -> int:
        """What these models' weights need together. They can take turns with one slab."""
        slab_bytes = max((cache.largest_slab_bytes for cache in caches), default=0)
        return sum(cache.fixed_bytes for cache in caches) + slab_bytes

    @staticmethod
    def minimum_bytes(caches: Sequence[ExpertCache], live_kv_bytes: int = 0) -> int:
        """With room for one more short conversation."""
        short = SHORT_CONVERSATION_TOKENS * max(cache.kv_token_bytes for cache in caches)
        return Placement.weight_bytes(caches) + live_kv_bytes + short

    def make_room(self, nbytes: int) -> bool:
        """For what can't be evicted. False while held experts are in the way."""
        while self.used_bytes + nbytes > self.budget_bytes:
            if not (
                (self.kv.spare_bytes and self.kv.evict_idle())
                or self._reclaim(None, EvictionLevel.ANYTHING)
                or self.kv.evict_idle()
            ):
                return False
        return True

    def admit(self, cache: ExpertCache) -> bool:
        if not self.make_room(cache.fixed_bytes):
            return False
        self.caches.append(cache)
        self.pin()
        return True

    def remove(self, cache: ExpertCache) -> None:
        self.caches.remove(cache)
        self._scores.pop(cache, None)
        self._memory.drop(cache)

    def place(self, cache: ExpertCache, expert: int, level: EvictionLevel = EvictionLevel.ANYTHING) -> bool:
        """Give an expert a slot. False while held experts, or those out of reach, are in the way."""
        size_class = cache.class_of(expert)
        while not size_class.free_slots:
            missing_bytes = self.used_bytes + size_class.slab_bytes - self.budget_bytes
            if missing_bytes <= 0 and not size_class.is_open.all():
                size_class.open_slab()
            elif level >= EvictionLevel.UNPINNED and 0 < missing_bytes <= self.kv.spare_bytes:
                self.kv.evict_idle()
            elif not self._reclaim(size_class, level):
                # With a slab of its own it has only to wait. Without one it might wait for ever.
                if (
                    level < EvictionLevel.ANYTHING
                    or size_class.is_open.any()
                    or not 0 < missing_bytes <= self.kv.idle_bytes
                ):
                    return False
                self.kv.evict_idle()
        cache.occupy(expert)
        return True

    def empty(self, cache: ExpertCache) -> None:
        """Give back every slab of a model that has no held expert in it."""
        for size_class in cache.classes:
            is_idle = size_class.is_open & ~cache.leases[size_class.occupants].any(axis=1)
            for slab in np.flatnonzero(is_idle).tolist():
                self._close(cache, size_class, slab)

    def learn(self, cache: ExpertCache, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        """Of `tokens` tokens, `counts[i]` chose `experts[i]`, in some layers or in all."""
        passed = tokens * cache.heat.learn(tokens, experts, counts)
        remaining = 0.5 ** (passed / _ACTIVITY_HALF_LIFE_TOKENS)
        steady = 0.5 ** (passed / _STEADY_HALF_LIFE_TOKENS)
        for each in self.caches:
            each.steady_activity = each.steady_activity * steady + (1 - steady) * (each is cache)
            each.activity = max(1e-9, each.activity * remaining + (1 - remaining) * (each is cache))
        self._scores.clear()
        self._tokens_to_pinning -= passed
        if self._tokens_to_pinning <= 0:
            self.pin()

    def mark_predicted(self, cache: ExpertCache, experts: Sequence[int]) -> None:
        cache.heat.mark_predicted(experts)
        self._scores.pop(cache, None)

    def pin(self) -> None:
        """Busy models get the larger shares, and each pins its favourites."""
        self._tokens_to_pinning = _TOKENS_BETWEEN_PINNINGS
        self._scores.clear()
        room_bytes = self.budget_bytes - self.kv.live_bytes - sum(cache.fixed_bytes for cache in self.caches)
        activity = sum(cache.activity for cache in self.caches)
        for cache in self.caches:
            hottest, quota = cache.heat.hottest(), room_bytes * PINNED_SHARE * cache.activity / activity
            hottest = hottest[~cache.is_redundant[hottest]]
            cache.is_pinned.fill(False)
            cache.is_pinned[hottest[cache.slot_bytes[hottest].cumsum() <= quota]] = True

    def _scores_of(self, cache: ExpertCache) -> Rates:
        if cache not in self._scores:
            is_kept = cache.is_pinned | cache.heat.is_predicted
            score = np.where(cache.is_redundant, 0, cache.heat.reuse_scores() * cache.activity + _KEEP_BONUS * is_kept)
            self._scores[cache] = np.append(score, (0, 0))  # for QUARANTINED and EMPTY
        return self._scores[cache]

    def _victims(self, target_class: SizeClass | None) -> Iterator[Victim]:
        for cache in self.caches:
            if not cache.users and cache.used_bytes == cache.fixed_bytes:
                yield Victim(EvictionLevel.IDLE_MODELS, 0, cache)
            for size_class in cache.classes:
                occupants = size_class.occupants
                is_protected = (cache.leases[occupants] > 0) | ~size_class.is_open[:, None]
                score = np.where(is_protected, np.inf, self._scores_of(cache)[occupants])
                if size_class is target_class:
                    least, number, nbytes = score.min(), occupants.flat[score.argmin()], size_class.slot_bytes
                else:
                    score = score.sum(axis=1)
                    least, number, nbytes = score.min(), score.argmin(), size_class.slab_bytes // _MOVE_PENALTY
                if least < np.inf:
                    in_use = EvictionLevel.UNPINNED if least < _KEEP_BONUS else EvictionLevel.ANYTHING
                    level = (
                        EvictionLevel.FREE_MEMORY
                        if not least
                        else in_use
                        if cache.users
                        else EvictionLevel.IDLE_EXPERTS
                    )
                    yield Victim(level, least / nbytes, cache, size_class, int(number))

    def _reclaim(self, target_class: SizeClass | None, level: EvictionLevel) -> bool:
        victim = min(self._victims(target_class), key=lambda each: each[:2], default=None)
        if victim is None or victim.level > level:
            return False
        self._remove_victim(victim, target_class)
        return True

    def _remove_victim(self, victim: Victim, target_class: SizeClass | None) -> None:
        _, _, cache, size_class, number = victim
        if size_class is None:
            self.remove(cache)
        elif size_class is target_class:
            self._evict(cache, number)
        else:
            self._close(cache, size_class, number)

    def _close(self, cache: ExpertCache, size_class: SizeClass, slab: int) -> None:
        for expert in size_class.occupants[slab].tolist():
            if expert >= 0:
                self._evict(cache, expert)
        size_class.close_slab(slab)
        self._memory.free(cache, size_class.slab_offset(slab), size_class.slab_bytes)

    def _evict(self, cache: ExpertCache, expert: int) -> None:
        self._memory.evict(cache, expert)
        cache.vacate(expert)

    def audit(self) -> None:
        assert self.used_bytes <= self.budget_bytes, "the budget is exceeded"
        for cache in self.caches:
            cache.audit()
