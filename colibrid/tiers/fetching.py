"""Serving misses. Waiting clients take turns, each within its share of the cache and with at least one slot.

A hold keeps an expert in its slot until the client has used it. Holds give progress, not correctness, which comes from
the version check: so they can be taken back from a client that stalls.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.policy.placement import Placement
from colibrid.tiers.disk import READER_THREADS
from colibrid.tiers.resident import ResidentModel

# Doubled at each attempt, so that a client that is only slow gets through in the end.
FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS = 1.0, 64.0
MAX_READS = 2 * READER_THREADS


@dataclass(eq=False)
class Tenant:
    """A client attached to a model."""

    model: ResidentModel
    bytes_read: int = 0
    notify: Callable[[protocol.Answer], object] = lambda _: None
    wanted: dict[int, None] = field(default_factory=dict)  # an ordered set
    held: set[int] = field(default_factory=set)
    hold_seconds: float = FIRST_HOLD_SECONDS
    expiry: asyncio.TimerHandle | None = None


class Fetcher:
    def __init__(self, placement: Placement) -> None:
        self.tenants: list[Tenant] = []  # whose turn is next comes first
        self._placement = placement
        self._reads = 0
        self._newcomers: list[Callable[[], bool]] = []

    def join(self, tenant: Tenant) -> None:
        self.tenants.append(tenant)

    def leave(self, tenant: Tenant) -> None:
        self.tenants.remove(tenant)
        self.release(tenant, None)

    async def admit(self, model: ResidentModel) -> None:
        """Wait for room for a model's dense weights. No hold is given meanwhile, so the wait is short."""
        admitted = asyncio.Event()

        def attempt() -> bool:
            if self._placement.admit(model.shelf):
                admitted.set()
            return admitted.is_set()

        self._newcomers.append(attempt)
        self._serve()
        await admitted.wait()

    def fetch(self, tenant: Tenant, request: protocol.Fetch, notify: Callable[[protocol.Answer], object]) -> None:
        self._let_go(tenant, None)
        tenant.notify = notify
        tenant.hold_seconds = min(FIRST_HOLD_SECONDS * 2 ** min(request.attempt, 16), LONGEST_HOLD_SECONDS)
        # Those already here are held first, or the others' reads might push them out.
        tenant.wanted = dict.fromkeys(sorted(request.experts, key=tenant.model.shelf.has_slot, reverse=True))
        self._serve()

    def release(self, tenant: Tenant, experts: list[int] | None) -> None:
        self._let_go(tenant, experts)
        self._serve()

    def _let_go(self, tenant: Tenant, experts: list[int] | None) -> None:
        held_before = len(tenant.held)
        for expert in [*tenant.wanted, *tenant.held] if experts is None else experts:
            tenant.wanted.pop(expert, None)
            if expert in tenant.held:
                tenant.held.remove(expert)
                tenant.model.shelf.holds[expert] -= 1
        if tenant.expiry and len(tenant.held) < held_before:  # only progress buys more time
            tenant.expiry.cancel()
            tenant.expiry = None
        if any(expert not in tenant.model.reads for expert in tenant.held):
            self._start_clock(tenant)

    def _next_in_turn(self, share_bytes: int) -> tuple[Tenant, int] | None:
        for tenant in self.tenants:
            expert = next(iter(tenant.wanted), None)
            if expert is not None:
                slots = max(1, share_bytes // tenant.model.shelf.class_of(expert).slot_bytes)
                if len(tenant.held) < slots:
                    return tenant, expert
        return None

    def _serve(self) -> None:
        self._newcomers = [attempt for attempt in self._newcomers if not attempt()]
        if self._newcomers or not self.tenants:
            return
        fixed_bytes = sum(shelf.fixed_bytes for shelf in self._placement.shelves if shelf.users)
        share_bytes = (self._placement.budget_bytes - fixed_bytes) // len(self.tenants)
        answered = set()
        while turn := self._next_in_turn(share_bytes):
            tenant, expert = turn
            model = tenant.model
            if not model.shelf.has_slot(expert):
                # If there is no room yet, nobody may overtake: this client would never see its turn again.
                if self._reads >= MAX_READS or not self._placement.place(model.shelf, expert):
                    break
                self._start_read(tenant, expert)
            del tenant.wanted[expert]
            tenant.held.add(expert)
            model.shelf.holds[expert] += 1
            self.tenants.remove(tenant)
            self.tenants.append(tenant)
            if expert not in model.reads:
                answered.add(tenant)
        for tenant in answered:
            self._answer(tenant)

    def _start_read(self, tenant: Tenant, expert: int) -> None:
        self._reads += 1
        tenant.model.shelf.holds[expert] += 1  # the read's own, which outlasts a client that dies
        tenant.model.reads[expert] = asyncio.create_task(self._read(tenant, expert))

    async def _read(self, asker: Tenant, expert: int) -> None:
        model, failure = asker.model, None
        try:
            nbytes = await model.read_expert(expert)
            asker.bytes_read += nbytes
        except ColibriError as error:
            failure = protocol.Failure(str(error))
            model.shelf.vacate(expert)
        self._reads -= 1
        model.shelf.holds[expert] -= 1
        del model.reads[expert]
        for tenant in [each for each in self.tenants if each.model is model and expert in each.held]:
            if failure:
                self._let_go(tenant, None)
                tenant.notify(failure)
            else:
                self._answer(tenant)
        self._serve()

    def _answer(self, tenant: Tenant) -> None:
        self._start_clock(tenant)
        tenant.notify(protocol.Landed())

    def _start_clock(self, tenant: Tenant) -> None:
        tenant.expiry = tenant.expiry or asyncio.get_running_loop().call_later(
            tenant.hold_seconds, self._expire, tenant
        )

    def _expire(self, tenant: Tenant) -> None:
        tenant.expiry = None
        if self.tenants == [tenant] and not self._newcomers:
            self._start_clock(tenant)  # it is in nobody's way
        else:
            tenant.notify(protocol.Expired())
            self.release(tenant, None)

    def audit(self, model: ResidentModel) -> None:
        for expert in range(model.expert_count):
            holders = sum(expert in tenant.held for tenant in self.tenants if tenant.model is model)
            assert model.shelf.holds[expert] == holders + (expert in model.reads), "a hold has no holder"
            landed = model.shelf.has_slot(expert) and expert not in model.reads
            assert model.arena.is_published(expert) == landed, "the version table and the slots disagree"
