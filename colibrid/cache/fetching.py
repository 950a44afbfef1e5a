"""Schedules reads into the expert cache: misses first, then prefetches, then warm-up with the hottest experts.

The unit of work is a client's request: all that it lacks of one layer gets slots, and goes to the drives together.

Waiting clients take turns, each within its share of the cache and with at least one slot. A lease keeps an
expert in its slot until the client has used it. Leases ensure progress, not correctness, which comes from the client's
check of the version table. So they can be taken back from a client that stalls.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from colibrid.cache.clients import AttachedClient
from colibrid.cache.resident import ResidentModel
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.policy.placement import EvictionLevel, Placement
from colibrid.storage import sources
from colibrid.storage.readers import Priority, Readers, ReadHandle
from colibrid.storage.reads import AbandonedError, Read

# Doubled at each attempt, so that a client that is only slow gets through in the end.
FIRST_LEASE_SECONDS = 1.0
LONGEST_LEASE_SECONDS = 64.0
# For each model. A read takes its slot when it is queued, so a long queue would only shrink the cache.
MAX_READS = {Priority.DEMAND: 32, Priority.PREFETCH: 16, Priority.WARM_UP: 8}


def _room_for_reads(model: ResidentModel, priority: Priority) -> int:
    return MAX_READS[priority] - [read.handle.priority for read in model.reads.values()].count(priority)


class Fetcher:
    def __init__(self, placement: Placement, readers: Readers, models: dict[str, ResidentModel]) -> None:
        self.clients: list[AttachedClient] = []  # in round-robin order
        self._placement = placement
        self._readers = readers
        self._models = models
        self._room_waiters: list[Callable[[], bool]] = []
        self._next_serve: asyncio.Handle | None = None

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
        client.model.store.collect()
        client.release(None)
        client.notify = notify
        client.lease_seconds = min(FIRST_LEASE_SECONDS * 2 ** min(request.attempt, 16), LONGEST_LEASE_SECONDS)
        # Cached experts are leased first, or the reads of the others might evict them.
        client.wanted = dict.fromkeys(sorted(request.experts, key=client.model.cache.has_slot, reverse=True))
        self._set_prefetch(client, request.prefetch)
        self.serve()

    def release(self, client: AttachedClient, experts: list[int] | None) -> None:
        client.model.store.collect()
        client.release(experts)
        if experts is None:
            self._set_prefetch(client, [])
        self.serve()

    def _set_prefetch(self, client: AttachedClient, experts: list[int]) -> None:
        """Replace the client's prefetches, and cancel the reads of those that no client wants any more."""
        model = client.model
        client.predicted = dict.fromkeys(experts)
        self._placement.mark_predicted(model.cache, experts)
        client.prefetch_queue = [expert for expert in client.predicted if not model.arena.ram.is_published(expert)]
        unwanted = {expert for expert, read in model.reads.items() if read.handle.priority == Priority.PREFETCH}
        for each in self.clients:
            if each.model is model:
                unwanted.difference_update(each.wanted, each.predicted)
        if unwanted:
            self._readers.change([model.reads[expert].handle for expert in unwanted], Priority.CANCELLED)

    def serve_soon(self) -> None:
        self._next_serve = self._next_serve or asyncio.get_running_loop().call_soon(self.serve)

    def serve(self) -> None:
        """Give out whatever slots and reads can be given now. Call it whenever memory may have become free."""
        if self._next_serve:
            self._next_serve.cancel()
            self._next_serve = None
        if self._room_waiters:
            self._room_waiters = [attempt for attempt in self._room_waiters if not attempt()]
        if not self._room_waiters:
            share_bytes = self._placement.cache_bytes // max(1, len(self.clients))
            if self._serve_misses(share_bytes):
                for client in self.clients:
                    self._serve_prefetches(client, share_bytes)
                self._warm_up()
        is_crowded = bool(self._room_waiters) or any(client.wanted for client in self.clients)
        for client in self.clients:
            client.model.arena.signals.set_crowded(is_crowded)
            # A client that is in nobody's way may keep its leases for as long as it likes.
            if (len(self.clients) > 1 or self._room_waiters) and not client.leased <= client.model.reads.keys():
                self._start_lease_timer(client)

    def _serve_misses(self, share_bytes: int) -> bool:
        """False if a miss is left waiting for room."""
        waiting = [client for client in self.clients if client.wanted]
        for turn, client in enumerate(waiting):
            leased = len(client.leased)
            has_room = self._lease(client, share_bytes, len(waiting) - turn)
            if len(client.leased) > leased:
                self.clients.remove(client)
                self.clients.append(client)
            if not has_room:
                return False  # If the others could go first, this client might starve.
        return True

    def _lease(self, client: AttachedClient, share_bytes: int, sharers: int) -> bool:
        """Lease what the client wants, within its share of the cache and of the reads. False if room runs out."""
        model = client.model
        most_reads = -(-_room_for_reads(model, Priority.DEMAND) // sharers)
        under_way = []
        reads: list[Read] = []
        has_room = True
        for expert in client.next_wanted(share_bytes):
            if expert in model.reads:
                under_way.append(model.reads[expert].handle)
            elif not model.cache.has_slot(expert):
                if len(reads) >= most_reads:
                    break
                has_room = self._placement.place(model.cache, expert)
                if not has_room:
                    break
                reads.append(self._plan_read(model, expert, Priority.DEMAND, client))
            client.lease(expert)
        if under_way:
            self._readers.change(under_way, Priority.DEMAND)
        if reads:
            model.store.read_experts(reads)
        return has_room

    def _serve_prefetches(self, client: AttachedClient, share_bytes: int) -> None:
        model = client.model
        experts = client.next_prefetches(share_bytes)
        most_reads = _room_for_reads(model, Priority.PREFETCH) if experts else 0
        reads: list[Read] = []
        for expert in experts:
            if expert in model.reads:
                handle = model.reads[expert].handle
                if handle.priority == Priority.WARM_UP:
                    self._readers.change([handle], Priority.PREFETCH)
            elif not model.cache.has_slot(expert):
                if len(reads) >= most_reads or not self._placement.place(model.cache, expert, EvictionLevel.UNPINNED):
                    break
                reads.append(self._plan_read(model, expert, Priority.PREFETCH, client))
            del client.prefetch_queue[0]
        if reads:
            model.store.read_experts(reads)

    def _warm_up(self) -> None:
        """Load the hottest experts until the cache is full. It never evicts an expert of a model that is in use."""
        for model in [each for each in self._models.values() if each.to_warm]:
            may_evict = model.cache.users and not model.is_loading_rest
            level = EvictionLevel.IDLE_EXPERTS if may_evict else EvictionLevel.FREE_MEMORY
            most_reads = _room_for_reads(model, Priority.WARM_UP)
            reads: list[Read] = []
            while model.to_warm and len(reads) < most_reads:
                expert = model.to_warm.popleft()
                if model.cache.has_slot(expert) or model.cache.is_redundant[expert]:
                    continue
                if self._placement.place(model.cache, expert, level):
                    reads.append(self._plan_read(model, expert, Priority.WARM_UP, None))
                else:
                    model.to_warm.clear()
            if reads:
                model.store.read_experts(reads)

    def _plan_read(
        self, model: ResidentModel, expert: int, priority: Priority, requester: AttachedClient | None
    ) -> Read:
        model.cache.leases_of[expert] += 1  # The read has a lease of its own, in case its client dies.
        handle = ReadHandle(priority, may_stripe=len(model.store.sources) > 1 and self._may_stripe(model, expert))
        return model.plan_read(expert, handle, partial(self._end_read, model, requester))

    def _may_stripe(self, model: ResidentModel, expert: int) -> bool:
        """A mirror that hangs keeps the slots that it was filling, so one slot is always kept from the mirrors."""
        size_class = model.cache.class_of(expert)
        slots = self._placement.cache_bytes // size_class.slab_bytes * size_class.slots_per_slab
        at_risk = model.quarantined + sum(read.handle.may_stripe for read in model.reads.values())
        return at_risk + 1 < slots

    def _end_read(self, model: ResidentModel, requester: AttachedClient | None, read: Read) -> None:
        expert = read.item
        if requester:
            requester.bytes_read += read.handle.bytes_read
        model.cache.leases_of[expert] -= 1
        del model.reads[expert]
        if read.error:
            self._drop_read(model, expert, read.error)
        self.serve_soon()

    def _drop_read(self, model: ResidentModel, expert: int, error: Exception) -> None:
        waiting = [each for each in self.clients if each.model is model and expert in each.leased]
        if isinstance(error, AbandonedError):
            self._quarantine(model, expert, error.ended)
            for client in waiting:
                client.release([expert])
                client.wanted = {expert: None} | client.wanted
            return
        failure = protocol.Failure(sources.explain_read(error))
        model.cache.vacate(expert)
        model.to_warm.clear()
        for client in waiting:
            client.release(None)
            client.notify(failure)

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

    def _start_lease_timer(self, client: AttachedClient) -> None:
        if not client.expiry:
            client.expiry = asyncio.get_running_loop().call_later(client.lease_seconds, self._expire, client)

    def _expire(self, client: AttachedClient) -> None:
        client.expiry = None
        if len(self.clients) > 1 or self._room_waiters:
            client.notify(protocol.LeaseExpired())
            self.release(client, None)

    def audit(self, model: ResidentModel) -> None:
        lease_counts = np.zeros(model.expert_count, int)
        is_landed = model.cache.slots >= 0
        for experts in (model.reads, *(client.leased for client in self.clients if client.model is model)):
            lease_counts[list(experts)] += 1
        is_landed[list(model.reads)] = False
        is_published = model.arena.ram.residency
        is_published[list(model.reads)] = False  # A read's thread may have published it already.
        assert (model.cache.leases[: model.expert_count] == lease_counts).all(), "a lease has no owner"
        assert (is_published == is_landed).all(), "the version table and the slots disagree"
