"""Schedules reads into the expert cache: misses first, then prefetches, then warm-up with the hottest experts.

Waiting clients are served round-robin, each within its share of the cache and with at least one slot. A lease keeps an
expert in its slot until the client has used it. Leases ensure progress, not correctness, which comes from the client's
check of the version table. So they can be taken back from a client that stalls.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from colibrid.cache.clients import AttachedClient
from colibrid.cache.resident import PendingRead, ResidentModel
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.policy.placement import EvictionLevel, Placement
from colibrid.storage import sources
from colibrid.storage.readers import Priority, Readers, ReadHandle
from colibrid.storage.store import AbandonedError

# Doubled at each attempt, so that a client that is only slow gets through in the end.
FIRST_LEASE_SECONDS = 1.0
LONGEST_LEASE_SECONDS = 64.0
# For each model. A read takes its slot when it is queued, so a long queue would only shrink the cache.
MAX_READS = {Priority.DEMAND: 16, Priority.PREFETCH: 8, Priority.WARM_UP: 4}


def _may_read(model: ResidentModel, priority: Priority) -> bool:
    return sum(read.handle.priority == priority for read in model.reads.values()) < MAX_READS[priority]


class Fetcher:
    def __init__(self, placement: Placement, readers: Readers, models: dict[str, ResidentModel]) -> None:
        self.clients: list[AttachedClient] = []  # in round-robin order
        self._placement = placement
        self._readers = readers
        self._models = models
        self._room_waiters: list[Callable[[], bool]] = []

    def join(self, client: AttachedClient) -> None:
        self.clients.append(client)

    def leave(self, client: AttachedClient) -> None:
        self.clients.remove(client)
        self.release(client, None)

    async def wait_for_room(self, take: Callable[[], bool]) -> None:
        """Retry `take` until it gets room for dense weights or KV state. No lease starts meanwhile, so it is brief."""
        admitted = asyncio.Event()

        def attempt() -> bool:
            if take():
                admitted.set()
            return admitted.is_set()

        self._room_waiters.append(attempt)
        self.serve()
        while not admitted.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(admitted.wait(), 2 * sources.STALL_SECONDS)
            if not admitted.is_set() and not any(client.expiry for client in self.clients):  # No lease will end.
                self._room_waiters.remove(attempt)
                self.serve()
                raise ColibriError("the memory that it needs is tied up by a drive that hangs. See `colibrid status`")

    def fetch(
        self, client: AttachedClient, request: protocol.Fetch, notify: Callable[[protocol.Response], object]
    ) -> None:
        self._release(client, None)
        client.notify = notify
        client.lease_seconds = min(FIRST_LEASE_SECONDS * 2 ** min(request.attempt, 16), LONGEST_LEASE_SECONDS)
        # Cached experts are leased first, or the reads of the others might evict them.
        client.wanted = dict.fromkeys(sorted(request.experts, key=client.model.cache.has_slot, reverse=True))
        self._set_prefetch(client, request.prefetch)
        self.serve()

    def release(self, client: AttachedClient, experts: list[int] | None) -> None:
        self._release(client, experts)
        if experts is None:
            self._set_prefetch(client, [])
        self.serve()

    def _set_prefetch(self, client: AttachedClient, experts: list[int]) -> None:
        """Replace the client's prefetches, and cancel the reads of those that no client wants any more."""
        model = client.model
        client.predicted = dict.fromkeys(experts)
        self._placement.mark_predicted(model.cache, experts)
        client.prefetch_queue = [
            expert for expert in reversed(client.predicted) if not model.arena.ram.is_published(expert)
        ]
        for expert, (handle, _) in model.reads.items():
            if handle.priority == Priority.PREFETCH and not self._is_wanted(model, expert):
                self._readers.change(handle, Priority.CANCELLED)

    def _is_wanted(self, model: ResidentModel, expert: int) -> bool:
        return any(each.model is model and (expert in each.wanted or expert in each.predicted) for each in self.clients)

    def _release(self, client: AttachedClient, experts: list[int] | None) -> None:
        client.release(experts)
        if any(expert not in client.model.reads for expert in client.leased):
            self._start_lease_timer(client)

    def serve(self) -> None:
        """Give out whatever slots and reads can be given now. Call it whenever memory may have become free."""
        self._room_waiters = [attempt for attempt in self._room_waiters if not attempt()]
        if not self._room_waiters:
            share_bytes = self._placement.cache_bytes // max(1, len(self.clients))
            if self._serve_misses(share_bytes):
                self._serve_prefetches(share_bytes)
                self._warm_up()

    def _can_serve(self, client: AttachedClient, share_bytes: int) -> bool:
        model = client.model
        expert = client.next_wanted(share_bytes)
        return expert is not None and (model.cache.has_slot(expert) or _may_read(model, Priority.DEMAND))

    def _next_client(self, share_bytes: int) -> AttachedClient | None:
        return next((each for each in self.clients if self._can_serve(each, share_bytes)), None)

    def _serve_misses(self, share_bytes: int) -> bool:
        """False if a miss is left waiting for room."""
        to_notify = set()
        while client := self._next_client(share_bytes):
            model = client.model
            expert = next(iter(client.wanted))
            if expert in model.reads:
                self._readers.change(model.reads[expert].handle, Priority.DEMAND)
            elif model.cache.has_slot(expert):
                to_notify.add(client)
            elif not self._start_read(model, expert, Priority.DEMAND, EvictionLevel.ANYTHING, client):
                break  # If the others could go first, this client might starve.
            client.lease(expert)
            self.clients.remove(client)
            self.clients.append(client)
        for each in to_notify:
            self._notify_ready(each)
        return client is None

    def _serve_prefetches(self, share_bytes: int) -> None:
        for client in self.clients:
            model = client.model
            while client.may_prefetch(share_bytes) and _may_read(model, Priority.PREFETCH):
                expert = client.prefetch_queue[-1]
                if expert in model.reads:
                    handle = model.reads[expert].handle
                    if handle.priority == Priority.WARM_UP:
                        self._readers.change(handle, Priority.PREFETCH)
                elif not model.cache.has_slot(expert):
                    is_started = self._start_read(model, expert, Priority.PREFETCH, EvictionLevel.UNPINNED, client)
                    if not is_started:
                        break
                client.prefetch_queue.pop()

    def _warm_up(self) -> None:
        """Load the hottest experts until the cache is full. It never evicts an expert of a model that is in use."""
        for model in list(self._models.values()):
            level = EvictionLevel.IDLE_EXPERTS if model.cache.users else EvictionLevel.FREE_MEMORY
            while model.to_warm and _may_read(model, Priority.WARM_UP):
                expert = model.to_warm.popleft()
                is_needed = not model.cache.has_slot(expert) and not model.cache.is_redundant[expert]
                if is_needed and not self._start_read(model, expert, Priority.WARM_UP, level):
                    model.to_warm.clear()

    def _start_read(
        self,
        model: ResidentModel,
        expert: int,
        priority: Priority,
        level: EvictionLevel,
        requester: AttachedClient | None = None,
    ) -> bool:
        if not self._placement.place(model.cache, expert, level):
            return False
        model.cache.leases[expert] += 1  # The read has a lease of its own, in case its client dies.
        # A mirror that hangs keeps the slots that it was filling, so one slot is always kept from the mirrors.
        size_class = model.cache.class_of(expert)
        slots = self._placement.cache_bytes // size_class.slab_bytes * size_class.slots_per_slab
        at_risk = model.quarantined + sum(read.handle.may_stripe for read in model.reads.values())
        handle = ReadHandle(priority, may_stripe=at_risk + 1 < slots)
        model.reads[expert] = PendingRead(handle, asyncio.create_task(self._read(model, expert, handle, requester)))
        return True

    async def _read(
        self, model: ResidentModel, expert: int, handle: ReadHandle, requester: AttachedClient | None
    ) -> None:
        failure = None
        try:
            await model.read_expert(expert, handle)
        except AbandonedError as abandoned:
            self._quarantine(model, expert, abandoned.ended)
        except Exception as error:
            failure = protocol.Failure(sources.explain_read(error))
            model.cache.vacate(expert)
            model.to_warm.clear()
        if requester:
            requester.bytes_read += handle.bytes_read
        model.cache.leases[expert] -= 1
        del model.reads[expert]
        for client in [each for each in self.clients if each.model is model and expert in each.leased]:
            if failure:
                self._release(client, None)
                client.notify(failure)
            elif model.cache.has_slot(expert):
                self._notify_ready(client)
            else:
                self._release(client, [expert])
                client.wanted = {expert: None} | client.wanted
                client.notify(protocol.ExpertsReady())  # It may be keeping leases, since it was told that nobody waits.
        self.serve()

    def _quarantine(self, model: ResidentModel, expert: int, ended: asyncio.Future[None]) -> None:
        """Keep the slot of an abandoned read out of use until that read has ended, since it may still write there."""
        size_class = model.cache.class_of(expert)
        slot = model.cache.quarantine(expert)
        model.quarantined += 1

        def free(_: object) -> None:
            model.quarantined -= 1
            size_class.free(slot)
            self.serve()

        ended.add_done_callback(free)

    def _notify_ready(self, client: AttachedClient) -> None:
        self._start_lease_timer(client)
        is_crowded = bool(client.wanted or self._room_waiters) or len(self.clients) > 1
        client.notify(protocol.ExpertsReady(is_crowded))

    def _start_lease_timer(self, client: AttachedClient) -> None:
        if not client.expiry:
            client.expiry = asyncio.get_running_loop().call_later(client.lease_seconds, self._expire, client)

    def _expire(self, client: AttachedClient) -> None:
        client.expiry = None
        if self.clients == [client] and not self._room_waiters:
            self._start_lease_timer(client)  # it is in nobody's way
        else:
            client.notify(protocol.LeaseExpired())
            self.release(client, None)

    def audit(self, model: ResidentModel) -> None:
        lease_counts = np.zeros(model.expert_count, int)
        is_landed = model.cache.slots >= 0
        for experts in (model.reads, *(client.leased for client in self.clients if client.model is model)):
            lease_counts[list(experts)] += 1
        is_landed[list(model.reads)] = False
        assert (model.cache.leases[: model.expert_count] == lease_counts).all(), "a lease has no owner"
        assert (model.arena.ram.residency == is_landed).all(), "the version table and the slots disagree"
