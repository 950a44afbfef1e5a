"""Copies experts to VRAM in the background, one at a time, so that no slot needs a lease.

A second version table says where they lie, by the same rule as RAM's: a word is cleared before its slot is overwritten,
and published after the bytes have landed.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.card import Card
from colibrid.cache.resident import ResidentModel
from colibrid.common.errors import ColibriError, GpuError
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import slot_for
from colibrid.ipc import protocol
from colibrid.policy.promotion import VramExpertCache
from colibrid.policy.slabs import ExpertCache
from colibrid.storage import sources
from colibrid.storage.readers import Priority, Readers, ReadHandle
from colibrid.storage.reads import AbandonedError

log = logging.getLogger(__name__)

RETRY_SECONDS = 10  # for an expert that could not be read


@dataclass(eq=False)
class _CachedModel:
    """A model with experts that may come to VRAM."""

    model: ResidentModel
    caches: dict[Card, VramExpertCache]
    staging: NDArray[np.uint8]  # keeps it mapped until it is unpinned, which may be after the model has closed
    handle: ReadHandle | None = None  # of the read into `staging`
    staging_task: asyncio.Task[bool] | None = None
    pinned_by: Gpu | None = None

    def pause(self, is_paused: bool) -> None:
        for cache in self.caches.values():
            cache.is_paused = is_paused


class Promoter:
    def __init__(self, readers: Readers, driver_thread: Executor, woken: asyncio.Event) -> None:
        """It sets `woken` when it may have more to do."""
        self._readers = readers
        self._thread = driver_thread
        self._woken = woken
        self._owners: dict[ExpertCache, _CachedModel] = {}

    @property
    def used_bytes(self) -> int:
        return sum(int(cache.slot_bytes @ (cache.slots >= 0)) for cache in self._owners)

    def add(self, model: ResidentModel, cards: Mapping[int | None, Card]) -> None:
        """`cards` has the card of each layer that is on one."""
        cached = _CachedModel(model, {}, model.staging)
        for card in dict.fromkeys(cards.values()):
            pairs = zip(model.manifest.experts, model.vram_sizes, strict=True)
            sizes = [size if cards.get(expert.layer) is card else 0 for expert, size in pairs]
            if any(sizes):
                cached.caches[card] = cache = VramExpertCache(model.cache, sizes, card.slab_bytes)
                self._owners[cache] = cached
                card.placement.admit(cache)

    def remove(self, model: ResidentModel) -> None:
        for cached in {each for each in self._owners.values() if each.model is model}:
            for card, cache in cached.caches.items():
                card.placement.remove(cache)
                del self._owners[cache]
            if cached.handle:
                self._readers.change([cached.handle], Priority.CANCELLED)
            self._thread.submit(_unpin, cached)

    def evict(self, cache: ExpertCache, expert: int) -> None:
        model = self._owners[cache].model
        model.arena.vram.unpublish(expert)
        model.cache.is_in_vram[expert] = False

    async def promote_all(self, cards: Sequence[Card]) -> int:
        """Move experts until none is worth moving, to each card in turn. Return how many were moved."""
        moves = 0
        busy = list(cards)
        while busy:
            card = busy.pop(0)
            if chosen := card.placement.promote():
                moves += await self._move(card, *chosen)
                busy.append(card)
        return moves

    async def _move(self, card: Card, cache: VramExpertCache, expert: int) -> bool:
        cached = self._owners[cache]
        offset = card.locate(cache, expert)
        tensors = cached.model.store.blocks.layouts[expert].placed

        def has_slot() -> bool:
            """While we wait, the model may be unloaded, or the slab be reserved."""
            return cache in self._owners and cache.has_slot(expert)

        is_staged = await self._stage(cached, cache, expert)
        if is_staged and has_slot():
            await asyncio.wrap_future(self._thread.submit(_upload, card.gpu, card.address + offset, cached, tensors))
        if not has_slot():
            return False
        if is_staged:
            cached.model.arena.vram.publish(expert, offset)
            cached.model.cache.is_in_vram[expert] = True
        else:
            cache.vacate(expert)
        return is_staged

    async def _stage(self, cached: _CachedModel, cache: VramExpertCache, expert: int) -> bool:
        """Read an expert into the staging buffer. A drive that hangs or fails pauses only its own model."""
        cached.pause(True)
        cached.staging_task = asyncio.create_task(self._read(cached, cache, expert))
        done, _ = await asyncio.wait([cached.staging_task], timeout=sources.STALL_SECONDS)
        return bool(done) and cached.staging_task.result()

    async def _read(self, cached: _CachedModel, cache: VramExpertCache, expert: int) -> bool:
        loop = asyncio.get_running_loop()
        cached.handle = ReadHandle(Priority.WARM_UP, may_stripe=False)
        pause_seconds = 0.0
        try:
            async with cached.model.staging_lock:
                try:
                    if cache in self._owners:
                        await cached.model.stage_expert(expert, cached.handle)
                        return True
                except AbandonedError as abandoned:
                    await asyncio.wait([abandoned.ended])
        except (ColibriError, OSError) as error:  # a client that needs this expert will be told the same
            log.warning("an expert is left out of VRAM for now: %s", sources.explain_read(error))
            cache.is_eligible[expert] = False
            pause_seconds = sources.STALL_SECONDS
            loop.call_later(RETRY_SECONDS, self._allow, cache, expert)
        finally:
            cached.handle = None
            if pause_seconds:
                loop.call_later(pause_seconds, self._resume, cached)
            else:
                self._resume(cached)
        return False

    def _resume(self, cached: _CachedModel) -> None:
        cached.pause(False)
        self._wake_if_in_use(cached.model.cache)

    def _allow(self, cache: VramExpertCache, expert: int) -> None:
        cache.is_eligible[expert] = True
        self._wake_if_in_use(cache.ram_cache)

    def _wake_if_in_use(self, ram_cache: ExpertCache) -> None:
        if ram_cache.users:  # or a damaged expert would be tried for ever
            self._woken.set()

    def audit(self) -> None:
        for cached in set(self._owners.values()):
            is_published = cached.model.arena.vram.residency
            has_slot = np.any([cache.slots >= 0 for cache in cached.caches.values()], axis=0)
            assert (is_published == cached.model.cache.is_in_vram).all(), "RAM's policy is wrong about VRAM"
            assert has_slot[is_published].all(), "an expert in VRAM has no slot"


def _upload(gpu: Gpu, slot: int, cached: _CachedModel, tensors: dict[str, protocol.Placed]) -> None:
    source = cached.staging.ctypes.data
    if cached.pinned_by is None:
        gpu.pin(source, len(cached.staging))
        cached.pinned_by = gpu
    for name, offset in slot_for(tensors).offsets.items():
        gpu.upload(slot + offset, source + tensors[name].offset, tensors[name].nbytes)
    gpu.wait()


def _unpin(cached: _CachedModel) -> None:
    if cached.pinned_by:
        with suppress(GpuError):
            cached.pinned_by.unpin(cached.staging.ctypes.data)
