"""The daemon's allocation on one GPU. Each of its slabs is free, holds experts, or is reserved for something else."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from colibrid.gpu.driver import Gpu
from colibrid.policy.promotion import VramPlacement
from colibrid.policy.slabs import ExpertCache
from colibrid.policy.vram_layout import choose_run


class Card:
    def __init__(
        self,
        gpu: Gpu,
        allocation: tuple[int, bytes],
        slabs: int,
        slab_bytes: int,
        on_evict: Callable[[ExpertCache, int], None],
    ) -> None:
        self.gpu = gpu
        self.address, self.handle = allocation
        self.slab_bytes = slab_bytes
        self.nbytes = slabs * slab_bytes
        self.is_reserved = np.zeros(slabs, bool)
        self.placement = VramPlacement(self.nbytes, self)  # of experts, in what is not reserved
        self._on_evict = on_evict
        self._expert_slabs: dict[tuple[ExpertCache, int], int] = {}  # by a cache, and the slab's offset in it

    @property
    def _has_experts(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.is_reserved)), list(self._expert_slabs.values()))

    def locate(self, cache: ExpertCache, expert: int) -> int:
        """The offset on the card of a slot that the placement has just given out."""
        within = (cache.offset(expert) - cache.class_of(expert).start) % self.slab_bytes
        key = (cache, cache.offset(expert) - within)
        if key not in self._expert_slabs:
            self._expert_slabs[key] = int(np.flatnonzero(~self.is_reserved & ~self._has_experts)[-1])
        return self._expert_slabs[key] * self.slab_bytes + within

    def reserve(self, count: int) -> range | None:
        """Take neighbouring slabs, and evict the experts in them. None if reserved slabs leave no such run."""
        first = choose_run(self.is_reserved, self._has_experts, count)
        if first is None:
            return None
        slabs = range(first, first + count)
        for key, slab in list(self._expert_slabs.items()):
            if slab in slabs:
                self.placement.close_slab_at(*key)
        self._set_reserved(slabs, True)
        return slabs

    def release(self, slabs: Iterable[int]) -> None:
        self._set_reserved(slabs, False)

    def _set_reserved(self, slabs: Iterable[int], is_reserved: bool) -> None:
        self.is_reserved[list(slabs)] = is_reserved
        self.placement.budget_bytes = int(np.count_nonzero(~self.is_reserved)) * self.slab_bytes

    def audit(self) -> None:
        self.placement.audit()
        assert self._has_experts.sum() * self.slab_bytes == self.placement.used_bytes, "a slab is lost or doubled"
        assert not (self._has_experts & self.is_reserved).any(), "a reserved slab holds experts"

    # The `MemoryBackend` methods, through which the placement acts.

    def evict(self, cache: ExpertCache, expert: int) -> None:
        self._on_evict(cache, expert)

    def free(self, cache: ExpertCache, offset: int, nbytes: int) -> None:
        del self._expert_slabs[cache, offset]

    def drop(self, cache: ExpertCache) -> None:
        for expert in np.flatnonzero(cache.slots >= 0).tolist():
            self.evict(cache, expert)
        self._expert_slabs = {key: slab for key, slab in self._expert_slabs.items() if key[0] is not cache}
