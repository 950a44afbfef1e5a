"""What one attached client wants, holds, and guesses that it will want next."""

import asyncio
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
    wanted: dict[int, None] = field(default_factory=dict)  # an ordered set
    leased: set[int] = field(default_factory=set)
    predicted: dict[int, None] = field(default_factory=dict)
    prefetch_queue: list[int] = field(default_factory=list)  # guesses still to be read, the likeliest last
    lease_seconds: float = 0.0
    expiry: asyncio.TimerHandle | None = None

    def _slots_in(self, share_bytes: int, expert: int) -> int:
        return share_bytes // self.model.cache.class_of(expert).slot_bytes

    def next_wanted(self, share_bytes: int) -> int | None:
        """None while it holds all that its share allows."""
        expert = next(iter(self.wanted), None)
        return expert if expert is not None and len(self.leased) < max(1, self._slots_in(share_bytes, expert)) else None

    def may_prefetch(self, share_bytes: int) -> bool:
        """Only once every miss has its slot, and while guesses leave the share room for the next ones."""
        if self.wanted or not self.prefetch_queue:
            return False
        return len(self.leased) + 2 * (len(self.predicted) - len(self.prefetch_queue) + 1) <= self._slots_in(
            share_bytes, self.prefetch_queue[-1]
        )

    def lease(self, expert: int) -> None:
        del self.wanted[expert]
        self.leased.add(expert)
        self.model.cache.leases[expert] += 1

    def release(self, experts: list[int] | None) -> None:
        """None stands for all."""
        held_before = len(self.leased)
        for expert in [*self.wanted, *self.leased] if experts is None else experts:
            self.wanted.pop(expert, None)
            if expert in self.leased:
                self.leased.remove(expert)
                self.model.cache.leases[expert] -= 1
        if self.expiry and len(self.leased) < held_before:  # only progress buys more time
            self.expiry.cancel()
            self.expiry = None
