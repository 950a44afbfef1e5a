"""The eviction policy: all models share one budget, and this decides which expert gets a slot and which loses one.

An expert's score is how soon it should be used again, times its model's share of recent tokens. The lowest score per
byte is evicted first. A leased expert is never evicted, and a pinned one only when nothing else is left.
"""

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
_ACTIVITY_HALF_LIFE_TOKENS = 16
_STEADY_HALF_LIFE_TOKENS = 4096
# A slab changes class only for a clear gain, since all its experts go at once and its pages must be cleared.
_MOVE_PENALTY = 2
# Added to the scores of pinned and prefetched experts. It exceeds any reuse score, so they are evicted last.
_KEEP_BONUS = 1e6
# One ranking chooses so small a share of a size class that its order still holds when the last of them goes.
_SLOTS_FOR_A_RANKED_VICTIM = 16
# Nor does it choose more than it takes to spread the cost of scoring, since older choices cause more misses.
_EXPERTS_FOR_A_RANKED_VICTIM = 256


class EvictionLevel(IntEnum):
    """What may be evicted to make room. Each level includes the ones before it."""

    FREE_MEMORY = 0  # and copies of what is in VRAM
    IDLE_EXPERTS = 1  # of models that nobody is using
    IDLE_MODELS = 2
    UNPINNED = 3
    ANYTHING = 4  # that isn't leased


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
    def spare_bytes(self) -> int: ...  # idle bytes that should be evicted before any expert
    def evict_idle(self) -> bool: ...


class _NoKV:
    """For a placement that has no KV state beside it."""

    used_bytes = live_bytes = idle_bytes = spare_bytes = 0

    def evict_idle(self) -> bool:
        return False


class Victim(NamedTuple):
    """A candidate for eviction: one expert, one slab, or a whole model."""

    level: EvictionLevel
    score_per_byte: float
    cache: ExpertCache
    size_class: SizeClass | None = None  # None for the whole model
    number: int = 0  # an expert if the class is the one that needs room, else a slab


def _level_needed(cache: ExpertCache, score: float) -> EvictionLevel:
    """The lowest level at which something of this cache, with this score, may be evicted."""
    if not score:
        return EvictionLevel.FREE_MEMORY
    if not cache.users:
        return EvictionLevel.IDLE_EXPERTS
    return EvictionLevel.UNPINNED if score < _KEEP_BONUS else EvictionLevel.ANYTHING


class Placement:
    def __init__(self, budget_bytes: int, memory: MemoryBackend, kv: KVPool | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.caches: list[ExpertCache] = []
        self.kv = kv or _NoKV()
        self._memory = memory
        self._scores: dict[ExpertCache, Rates] = {}  # cached until the heat changes
        self._tokens_to_pinning = 0.0
        self._next_victims: dict[SizeClass, dict[int, None]] = {}  # the least wanted first

    @property
    def used_bytes(self) -> int:
        return self.kv.used_bytes + sum(cache.used_bytes for cache in self.caches)

    @property
    def cache_bytes(self) -> int:
        """What the models and conversations in use leave for experts."""
        return self.budget_bytes - self.kv.live_bytes - sum(cache.fixed_bytes for cache in self.caches if cache.users)

    @staticmethod
    def weight_bytes(caches: Sequence[ExpertCache]) -> int:
        """The least that these models' weights need together. They can take turns with a single slab."""
        slab_bytes = max((cache.largest_slab_bytes for cache in caches), default=0)
        return sum(cache.fixed_bytes for cache in caches) + slab_bytes

    @staticmethod
    def minimum_bytes(caches: Sequence[ExpertCache], live_kv_bytes: int = 0) -> int:
        """The least budget for these models, with room for one more short conversation."""
        short = max(cache.sequence_bytes(SHORT_CONVERSATION_TOKENS) for cache in caches)
        return Placement.weight_bytes(caches) + live_kv_bytes + short

    def make_room(self, nbytes: int) -> bool:
        """Evict until `nbytes` are free for dense weights or KV state. False while leased experts are in the way."""
        while self.used_bytes + nbytes > self.budget_bytes:
            if self.kv.spare_bytes and self.kv.evict_idle():
                continue
            if self._reclaim(None, EvictionLevel.ANYTHING):
                continue
            if not self.kv.evict_idle():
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
        self._next_victims.clear()
        self._memory.drop(cache)

    def place(self, cache: ExpertCache, expert: int, level: EvictionLevel = EvictionLevel.ANYTHING) -> bool:
        """Give an expert a slot, evicting up to `level`. False if that can't make room."""
        size_class = cache.class_of(expert)
        while not size_class.free_slots:
            missing_bytes = self.used_bytes + size_class.slab_bytes - self.budget_bytes
            if missing_bytes <= 0 and not size_class.is_open.all():
                size_class.open_slab()
            elif level >= EvictionLevel.UNPINNED and 0 < missing_bytes <= self.kv.spare_bytes:
                self.kv.evict_idle()
            elif level >= EvictionLevel.UNPINNED and self._evict_next(cache, size_class):
                break
            elif not self._reclaim(size_class, level):
                # A size class that has a slab can wait for a lease to end. One that has none might wait for ever, so
                # it may evict any idle KV state.
                needs_first_slab = level == EvictionLevel.ANYTHING and not size_class.is_open.any()
                if not (needs_first_slab and 0 < missing_bytes <= self.kv.idle_bytes):
                    return False
                self.kv.evict_idle()
        cache.occupy(expert)
        return True

    def empty(self, cache: ExpertCache) -> None:
        """Give back every slab of a model that has no leased expert in it."""
        for size_class in cache.classes:
            is_idle = size_class.is_open & ~cache.leases[size_class.occupants].any(axis=1)
            for slab in np.flatnonzero(is_idle).tolist():
                self._close(cache, size_class, slab)

    def learn(self, cache: ExpertCache, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        """Add routing counts for some layers or all: of `tokens` tokens, `counts[i]` were routed to `experts[i]`."""
        passed = tokens * cache.heat.learn(tokens, experts, counts)
        remaining = 0.5 ** (passed / _ACTIVITY_HALF_LIFE_TOKENS)
        steady = 0.5 ** (passed / _STEADY_HALF_LIFE_TOKENS)
        for each in self.caches:
            share = 1.0 if each is cache else 0.0
            each.steady_activity = each.steady_activity * steady + (1 - steady) * share
            each.activity = max(1e-9, each.activity * remaining + (1 - remaining) * share)
        self._scores.clear()
        if tokens > 1 or len(self.caches) > 1:  # Then the scores of other experts than these change much.
            self._next_victims.clear()
        self._spare(cache, experts)
        self._tokens_to_pinning -= passed
        if self._tokens_to_pinning <= 0:
            self.pin()

    def mark_predicted(self, cache: ExpertCache, experts: Sequence[int]) -> None:
        cache.heat.mark_predicted(experts)
        self._scores.pop(cache, None)
        self._spare(cache, experts)

    def pin(self) -> None:
        """Pin each model's hottest experts. Busier models get a larger quota."""
        self._tokens_to_pinning = _TOKENS_BETWEEN_PINNINGS
        self._scores.clear()
        self._next_victims.clear()
        room_bytes = self.budget_bytes - self.kv.live_bytes - sum(cache.fixed_bytes for cache in self.caches)
        activity = sum(cache.activity for cache in self.caches)
        for cache in self.caches:
            quota = room_bytes * PINNED_SHARE * cache.activity / activity
            hottest = cache.heat.hottest()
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
        """The best candidate in each size class of each model. `target_class` is the one that needs room."""
        for cache in self.caches:
            if not cache.users and cache.used_bytes == cache.fixed_bytes:
                yield Victim(EvictionLevel.IDLE_MODELS, 0, cache)
            for size_class in cache.classes:
                occupants = size_class.occupants
                is_protected = (cache.leases[occupants] > 0) | ~size_class.is_open[:, None]
                score = np.where(is_protected, np.inf, self._scores_of(cache)[occupants])
                if size_class is target_class:
                    # One slot of the same size is enough.
                    least = score.min()
                    number = occupants.flat[score.argmin()]
                    nbytes = size_class.slot_bytes
                else:
                    # Slots of another size or model are of use only as a whole slab.
                    score = score.sum(axis=1)
                    least = score.min()
                    number = score.argmin()
                    nbytes = size_class.slab_bytes // _MOVE_PENALTY
                if least < np.inf:
                    level = _level_needed(cache, least)
                    yield Victim(level, least / nbytes, cache, size_class, int(number))

    def _reclaim(self, target_class: SizeClass | None, level: EvictionLevel) -> bool:
        victims = sorted(self._victims(target_class), key=lambda each: each[:2])
        if not victims or victims[0].level > level:
            return False
        best = victims[0]
        self._remove_victim(best, target_class)
        if target_class and best.size_class is target_class and best.level == EvictionLevel.UNPINNED:
            rivals = [each.score_per_byte * target_class.slot_bytes for each in victims[1:] if each.level == best.level]
            self._rank_victims(best.cache, target_class, below=min([_KEEP_BONUS, *rivals]))
        return True

    def _rank_victims(self, cache: ExpertCache, size_class: SizeClass, below: float) -> None:
        """Choose the next victims all at once. Scoring every expert for each miss would take as long as its read."""
        [cached] = np.nonzero(size_class.occupants.ravel() >= 0)
        experts = size_class.occupants.ravel()[cached]
        scores = np.where(cache.leases[experts] > 0, np.inf, self._scores_of(cache)[experts])
        count = min(len(experts) // _SLOTS_FOR_A_RANKED_VICTIM, len(cache.slots) // _EXPERTS_FOR_A_RANKED_VICTIM)
        lowest = np.argpartition(scores, count)[:count] if count else cached[:0]
        lowest = lowest[np.argsort(scores[lowest])]
        self._next_victims[size_class] = dict.fromkeys(experts[lowest[scores[lowest] < below]].tolist())

    def _evict_next(self, cache: ExpertCache, size_class: SizeClass) -> bool:
        ranked = self._next_victims.get(size_class)
        while ranked:
            expert = next(iter(ranked))
            del ranked[expert]
            if cache.has_slot(expert) and not cache.leases_of[expert]:
                self._evict(cache, expert)
                return True
        return False

    def _spare(self, cache: ExpertCache, experts: Sequence[int]) -> None:
        """These are wanted again, so their places among the next victims no longer hold."""
        for size_class in cache.classes:
            if ranked := self._next_victims.get(size_class):
                for expert in ranked.keys() & experts:
                    del ranked[expert]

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
