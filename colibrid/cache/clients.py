"""An attached client's state in the expert cache: its misses, its leases and its prefetches."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from colibrid.cache.resident import ResidentModel
from colibrid.ipc import protocol


@dataclass(eq=False)
class AttachedClient:
    model: ResidentModel
    bytes_read: int = 0
    uses_vram: bool = True  # until it is refused, or says otherwise
    notify: Callable[[protocol.Response], object] = lambda _: None
    wanted: dict[int, None] = field(default_factory=dict)  # the experts of its Fetch that it has yet to lease, in order
    leased: set[int] = field(default_factory=set)
    predicted: dict[int, None] = field(default_factory=dict)  # all that it asked to prefetch
    prefetch_queue: list[int] = field(default_factory=list)  # those not started yet, the likeliest first
    lease_seconds: float = 0.0
    expiry: asyncio.TimerHandle | None = None

    def _slots_in(self, share_bytes: int, expert: int) -> int:
        return share_bytes // self.model.cache.class_of(expert).slot_bytes

    def next_wanted(self, share_bytes: int) -> list[int]:
        """The next experts to lease, as many as the client's share of the cache has room for."""
        if not self.wanted:
            return []
        room = max(1, self._slots_in(share_bytes, next(iter(self.wanted)))) - len(self.leased)
        return list(itertools.islice(self.wanted, max(0, room)))

    def next_prefetches(self, share_bytes: int) -> list[int]:
        """Once every miss has a slot, as many as the client's share has room for."""
        if self.wanted or not self.prefetch_queue:
            return []
        # Each prefetch counts twice, to leave room for the next layer's.
        allowed = (self._slots_in(share_bytes, self.prefetch_queue[0]) - len(self.leased)) // 2
        return self.prefetch_queue[: max(0, allowed - len(self.predicted) + len(self.prefetch_queue))]

    def lease(self, expert: int) -> None:
        del self.wanted[expert]
        self.leased.add(expert)
        self.model.cache.leases_of[expert] += 1

    def release(self, experts: list[int] | None) -> None:
        """End the leases on these experts, and stop wanting them. None means all."""
        leased_before = len(self.leased)
        if experts is None:
            experts = [*self.wanted, *self.leased]
        for expert in experts:
            self.wanted.pop(expert, None)
            if expert in self.leased:
                self.leased.remove(expert)
                self.model.cache.leases_of[expert] -= 1
        if self.expiry and len(self.leased) < leased_before:  # Only progress resets the timer.
            self.expiry.cancel()
            self.expiry = None
