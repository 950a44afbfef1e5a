"""Who gets a slot and a read, and when: misses first, then clients' guesses, then the experts that history favours.

Waiting clients take turns, each within its share of the cache and with at least one slot. A hold keeps an expert in its
slot until the client has used it. Holds give progress, not correctness, which comes from the version check: so they can
be taken back from a client that stalls.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from colibrid.cache.resident import Reading, ResidentModel
from colibrid.cache.tenants import Tenant
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.policy.placement import Placement, Reach
from colibrid.storage import sources
from colibrid.storage.readers import Readers, Ticket, Urgency
from colibrid.storage.store import AbandonedError

# Doubled at each attempt, so that a client that is only slow gets through in the end.
FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS = 1.0, 64.0
# For each model. A read takes its slot when it is queued, so a long queue would only shrink the cache.
MAX_READS = {Urgency.DEMAND: 16, Urgency.PREFETCH: 8, Urgency.WARM_UP: 4}


def _may_read(model: ResidentModel, urgency: Urgency) -> bool:
    return sum(read.ticket.urgency == urgency for read in model.reads.values()) < MAX_READS[urgency]


class Fetcher:
    def __init__(self, placement: Placement, readers: Readers, models: dict[str, ResidentModel]) -> None:
        self.tenants: list[Tenant] = []  # whose turn is next comes first
        self._placement, self._readers, self._models = placement, readers, models
        self._newcomers: list[Callable[[], bool]] = []

    def join(self, tenant: Tenant) -> None:
        self.tenants.append(tenant)

    def leave(self, tenant: Tenant) -> None:
        self.tenants.remove(tenant)
        self.release(tenant, None)

    async def wait_for_room(self, take: Callable[[], bool]) -> None:
        """Until `take` gets room for dense weights or KV state. No hold is given meanwhile, so the wait is short."""
        admitted = asyncio.Event()

        def attempt() -> bool:
            if take():
                admitted.set()
            return admitted.is_set()

        self._newcomers.append(attempt)
        self.serve()
        while not admitted.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(admitted.wait(), 2 * sources.STALL_SECONDS)
            if not admitted.is_set() and not any(tenant.expiry for tenant in self.tenants):  # no hold will end
                self._newcomers.remove(attempt)
                self.serve()
                raise ColibriError("the memory that it needs is tied up by a drive that hangs. See `colibrid status`")

    def fetch(self, tenant: Tenant, request: protocol.Fetch, notify: Callable[[protocol.Answer], object]) -> None:
        self._let_go(tenant, None)
        tenant.notify = notify
        tenant.hold_seconds = min(FIRST_HOLD_SECONDS * 2 ** min(request.attempt, 16), LONGEST_HOLD_SECONDS)
        # Those already here are held first, or the others' reads might push them out.
        tenant.wanted = dict.fromkeys(sorted(request.experts, key=tenant.model.shelf.has_slot, reverse=True))
        self._guess(tenant, request.ahead)
        self.serve()

    def release(self, tenant: Tenant, experts: list[int] | None) -> None:
        self._let_go(tenant, experts)
        if experts is None:
            self._guess(tenant, [])
        self.serve()

    def _guess(self, tenant: Tenant, experts: list[int]) -> None:
        """Reads for earlier guesses that have proved wrong are cancelled."""
        model, tenant.guessed = tenant.model, dict.fromkeys(experts)
        self._placement.expect(model.shelf, experts)
        tenant.ahead = [expert for expert in reversed(tenant.guessed) if not model.arena.ram.is_published(expert)]
        for expert, (ticket, _) in model.reads.items():
            if ticket.urgency == Urgency.PREFETCH and not any(
                each.model is model and (expert in each.wanted or expert in each.guessed) for each in self.tenants
            ):
                self._readers.change(ticket, Urgency.CANCELLED)

    def _let_go(self, tenant: Tenant, experts: list[int] | None) -> None:
        tenant.let_go(experts)
        if any(expert not in tenant.model.reads for expert in tenant.held):
            self._start_clock(tenant)

    def serve(self) -> None:
        self._newcomers = [attempt for attempt in self._newcomers if not attempt()]
        if not self._newcomers:
            share_bytes = self._placement.cache_bytes // max(1, len(self.tenants))
            if self._serve_misses(share_bytes):
                self._serve_guesses(share_bytes)
                self._warm_up()

    def _is_due(self, tenant: Tenant, share_bytes: int) -> bool:
        expert, model = tenant.next_wanted(share_bytes), tenant.model
        return expert is not None and (model.shelf.has_slot(expert) or _may_read(model, Urgency.DEMAND))

    def _serve_misses(self, share_bytes: int) -> bool:
        """False if a miss is left waiting for room."""
        answered = set()
        while tenant := next((each for each in self.tenants if self._is_due(each, share_bytes)), None):
            model, expert = tenant.model, next(iter(tenant.wanted))
            if expert in model.reads:
                self._readers.change(model.reads[expert].ticket, Urgency.DEMAND)
            elif model.shelf.has_slot(expert):
                answered.add(tenant)
            elif not self._start_read(model, expert, Urgency.DEMAND, Reach.ANYTHING, tenant):
                break  # nobody may overtake: this client would never see its turn again
            tenant.hold(expert)
            self.tenants.remove(tenant)
            self.tenants.append(tenant)
        for each in answered:
            self._answer(each)
        return tenant is None

    def _serve_guesses(self, share_bytes: int) -> None:
        for tenant in self.tenants:
            model = tenant.model
            while tenant.may_prefetch(share_bytes) and _may_read(model, Urgency.PREFETCH):
                expert = tenant.ahead[-1]
                if expert in model.reads:
                    if (ticket := model.reads[expert].ticket).urgency == Urgency.WARM_UP:
                        self._readers.change(ticket, Urgency.PREFETCH)
                elif not model.shelf.has_slot(expert) and not self._start_read(
                    model, expert, Urgency.PREFETCH, Reach.UNPINNED, tenant
                ):
                    break
                tenant.ahead.pop()

    def _warm_up(self) -> None:
        """It ends when the cache is full: what the conversation has brought in is worth more than history."""
        for model in list(self._models.values()):
            reach = Reach.IDLE_EXPERTS if model.shelf.users else Reach.FREE_MEMORY
            while model.to_warm and _may_read(model, Urgency.WARM_UP):
                expert = model.to_warm.popleft()
                is_needed = not model.shelf.has_slot(expert) and not model.shelf.is_spare[expert]
                if is_needed and not self._start_read(model, expert, Urgency.WARM_UP, reach):
                    model.to_warm.clear()

    def _start_read(
        self, model: ResidentModel, expert: int, urgency: Urgency, reach: Reach, asker: Tenant | None = None
    ) -> bool:
        if not self._placement.place(model.shelf, expert, reach):
            return False
        model.shelf.holds[expert] += 1  # the read's own, which outlasts a client that dies
        # A mirror that hangs keeps the slots that it was filling, so one slot is always kept from the mirrors.
        size_class = model.shelf.class_of(expert)
        slots = self._placement.cache_bytes // size_class.slab_bytes * size_class.slots_per_slab
        at_risk = model.quarantined + sum(read.ticket.may_stripe for read in model.reads.values())
        ticket = Ticket(urgency, may_stripe=at_risk + 1 < slots)
        model.reads[expert] = Reading(ticket, asyncio.create_task(self._read(model, expert, ticket, asker)))
        return True

    async def _read(self, model: ResidentModel, expert: int, ticket: Ticket, asker: Tenant | None) -> None:
        failure = None
        try:
            await model.read_expert(expert, ticket)
        except AbandonedError as abandoned:
            self._quarantine(model, expert, abandoned.ended)
        except Exception as error:
            failure = protocol.Failure(sources.explain_read(error))
            model.shelf.vacate(expert)
            model.to_warm.clear()
        if asker:
            asker.bytes_read += ticket.bytes_read
        model.shelf.holds[expert] -= 1
        del model.reads[expert]
        for tenant in [each for each in self.tenants if each.model is model and expert in each.held]:
            if failure:
                self._let_go(tenant, None)
                tenant.notify(failure)
            elif model.shelf.has_slot(expert):
                self._answer(tenant)
            else:
                self._let_go(tenant, [expert])
                tenant.wanted = {expert: None} | tenant.wanted
                tenant.notify(protocol.Landed())  # it may be keeping slots that it was told nobody needs
        self.serve()

    def _quarantine(self, model: ResidentModel, expert: int, ended: asyncio.Future[None]) -> None:
        size_class, slot = model.shelf.class_of(expert), model.shelf.quarantine(expert)

        model.quarantined += 1

        def free(_: object) -> None:
            model.quarantined -= 1
            size_class.free(slot)
            self.serve()

        ended.add_done_callback(free)

    def _answer(self, tenant: Tenant) -> None:
        self._start_clock(tenant)
        tenant.notify(protocol.Landed(bool(tenant.wanted or self._newcomers) or len(self.tenants) > 1))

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
        holders, is_landed = np.zeros(model.expert_count, int), model.shelf.slots >= 0
        for experts in (model.reads, *(tenant.held for tenant in self.tenants if tenant.model is model)):
            holders[list(experts)] += 1
        is_landed[list(model.reads)] = False
        assert (model.shelf.holds[: model.expert_count] == holders).all(), "a hold has no holder"
        assert (model.arena.ram.residency == is_landed).all(), "the version table and the slots disagree"
