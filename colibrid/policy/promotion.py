"""Which experts go to VRAM. It is RAM's policy, but it scores experts by their heat in the present conversation.

No miss waits for VRAM, so it is filled in the background. An expert is promoted only for a clear gain, since the one
that it evicts may have no copy in RAM.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibrid.policy.heat import Rates
from colibrid.policy.placement import EvictionLevel, Placement, Victim
from colibrid.policy.slabs import ExpertCache, SizeClass

MARGIN = 1.25  # An expert must be this many times as hot as the one that it replaces.


class VramExpertCache(ExpertCache):
    """A model's slots in VRAM. It shares the heat of `ram_cache`. `slot_sizes` is 0 for experts that stay in RAM."""

    def __init__(self, ram_cache: ExpertCache, slot_sizes: Sequence[int], vram_slab_bytes: int) -> None:
        largest = max(slot_sizes)
        super().__init__(0, [size or largest for size in slot_sizes], 1, slab_bytes=vram_slab_bytes)
        self.ram_cache = ram_cache
        self.heat = ram_cache.heat
        self.is_eligible = np.array(slot_sizes) > 0
        self.is_paused = False  # while its drive is in trouble

    @property
    def lacks_experts(self) -> bool:
        return bool((self.is_eligible & (self.slots < 0)).any())


class _Move(NamedTuple):
    rank: tuple[bool, bool, float]  # whether a slot is free, whether the model is in use, and the score per byte
    cache: VramExpertCache
    expert: int
    victim: Victim | None = None


class VramPlacement(Placement):
    def _scores_of(self, cache: ExpertCache) -> Rates:
        if cache not in self._scores:
            self._scores[cache] = np.append(cache.heat.conversation_rates() * cache.activity, (0, 0))
        return self._scores[cache]

    def close_slab_at(self, cache: ExpertCache, offset: int) -> None:
        """Evict the experts in the slab that starts at this offset of `cache`."""
        size_class = next(each for each in cache.classes if each.start <= offset < each.end)
        self._close(cache, size_class, (offset - size_class.start) // size_class.slab_bytes)

    def promote(self) -> tuple[VramExpertCache, int] | None:
        """Give a slot to the expert that most deserves one, if any does."""
        caches = [cache for cache in self.caches if isinstance(cache, VramExpertCache)]
        for cache in caches:
            cache.users = cache.ram_cache.users
            cache.activity = cache.ram_cache.steady_activity
        self._scores.clear()
        moves = (self._best_move(cache, size_class) for cache in caches for size_class in cache.classes)
        move = max(filter(None, moves), key=lambda each: each.rank, default=None)
        if move is None:
            return None
        if move.victim:
            self._remove_victim(move.victim, move.cache.class_of(move.expert))
        self.place(move.cache, move.expert, EvictionLevel.FREE_MEMORY)
        return move.cache, move.expert

    def _best_move(self, cache: VramExpertCache, size_class: SizeClass) -> _Move | None:
        [absent] = np.nonzero(cache.is_eligible & (cache.slots < 0) & (cache.slot_bytes == size_class.slot_bytes))
        if cache.is_paused or not len(absent):
            return None
        scores = self._scores_of(cache)[absent]
        # Free slots rank first, so a new slab fills up before it can be evicted for having a low total score.
        rank = (bool(size_class.free_slots), cache.users > 0, scores.max() / size_class.slot_bytes)
        move = _Move(rank, cache, int(absent[scores.argmax()]))
        if size_class.free_slots or self.used_bytes + size_class.slab_bytes <= self.budget_bytes:
            return move
        # Evicting a whole slab is compared with the experts that would fill it. Its score has a penalty in it already.
        slab_score = np.sort(scores)[-size_class.slots_per_slab :].sum() / size_class.slab_bytes
        for victim in sorted(self._victims(size_class), key=lambda each: each[:2]):
            score = rank[2] / MARGIN if victim.size_class is size_class else slab_score
            if victim.size_class and (cache.users > 0, score) > (victim.cache.users > 0, victim.score_per_byte):
                return move._replace(victim=victim)
        return None
