"""The VRAM tier: the hottest experts, copied in the background into memory that clients map by CUDA IPC.

A second version table says where they lie, by the same rule as RAM's: a word is cleared before its slot is
overwritten, and published after the bytes have landed. One expert moves at a time, so no slot needs a lease.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from colibrid.cache.resident import ResidentModel
from colibrid.cache.vram_budget import VramBudget
from colibrid.common.errors import ColibriError, GpuError
from colibrid.gpu.driver import Gpu
from colibrid.gpu.slots import slot_for
from colibrid.ipc import protocol
from colibrid.policy.promotion import VramExpertCache, VramPlacement
from colibrid.policy.slabs import ExpertCache
from colibrid.storage import sources
from colibrid.storage.readers import Priority, Readers, ReadHandle
from colibrid.storage.store import AbandonedError

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # between checks of the heat, while nothing is worth moving
RETRY_SECONDS = 10  # for an expert that could not be read


@dataclass(eq=False)
class _CachedModel:
    """A model with experts that may come to VRAM."""

    model: ResidentModel
    cache: VramExpertCache
    staging: NDArray[np.uint8]  # keeps it mapped until it is unpinned, which may be after the model has closed
    slabs: dict[int, int] = field(default_factory=dict)  # the numbers of its VRAM slabs, by their offset in `cache`
    handle: ReadHandle | None = None  # of the read into `staging`
    staging_task: asyncio.Task[bool] | None = None
    is_page_locked: bool = False


class VramTier:
    """Clients see the cards' allocations end to end, and a word's page number counts along all of them."""

    def __init__(self, budget: VramBudget, readers: Readers, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called after each run of promotions."""
        self._readers = readers
        self._on_settled = on_settled
        self.vram_slab_bytes = budget.vram_slab_bytes
        self.problem = budget.problem
        self.promotion = VramPlacement(budget.nbytes, self)
        self._cards: list[protocol.Card] = []
        self._slabs: list[tuple[Gpu, int]] = []
        for (gpu, count), (address, handle) in zip(budget.slabs.items(), budget.allocations, strict=True):
            self._cards.append(protocol.Card(gpu.uuid, handle, count * self.vram_slab_bytes))
            self._slabs += [(gpu, address + number * self.vram_slab_bytes) for number in range(count)]
        self._names = [gpu.name for gpu in budget.slabs]
        # Free slabs are taken from the end. In this order they come from each card in turn.
        index_on_card = [index for count in budget.slabs.values() for index in range(count)]
        self._free_slabs = sorted(range(len(self._slabs)), key=index_on_card.__getitem__, reverse=True)
        self._cached_models: dict[ExpertCache, _CachedModel] = {}
        self._thread = ThreadPoolExecutor(1, "colibrid-vram")  # the driver's calls block, and must keep their order
        self._woken = asyncio.Event()

    def status(self) -> protocol.Vram:
        used_bytes = sum(
            int(each.cache.slot_bytes @ each.model.cache.is_in_vram) for each in self._cached_models.values()
        )
        return protocol.Vram(self.promotion.budget_bytes, used_bytes, self._names, self.problem)

    def _cached_model_of(self, model: ResidentModel) -> _CachedModel | None:
        return next((cached for cached in self._cached_models.values() if cached.model is model), None)

    def cards_for(self, model: ResidentModel) -> list[protocol.Card]:
        return self._cards if self._cached_model_of(model) else []

    def add(self, model: ResidentModel) -> None:
        if any(model.vram_sizes) and not self.problem and not self._cached_model_of(model):
            cache = VramExpertCache(model.cache, model.vram_sizes, self.vram_slab_bytes)
            self._cached_models[cache] = _CachedModel(model, cache, model.staging)
            self.promotion.admit(cache)
        self.wake()

    def remove(self, model: ResidentModel) -> None:
        if cached := self._cached_model_of(model):
            self.promotion.remove(cached.cache)

    def wake(self) -> None:
        """Look for experts to promote, because the heat has changed or a client has come or gone."""
        self._woken.set()

    async def run(self) -> None:
        try:
            while await self._woken.wait():
                self._woken.clear()
                moves = 0
                while chosen := self.promotion.promote():
                    cache, expert = chosen
                    if await self._move(self._cached_models[cache], expert):
                        moves += 1
                if moves:
                    self._on_settled()
                await asyncio.sleep(PAUSE_SECONDS)
        except GpuError as error:
            log.warning("the VRAM tier is dropped until the daemon restarts: %s", error)
            self.problem = str(error)
            for cached in list(self._cached_models.values()):
                self.promotion.remove(cached.cache)
            self._on_settled()

    async def _move(self, cached: _CachedModel, expert: int) -> bool:
        cache = cached.cache
        size_class = cache.class_of(expert)
        within = (cache.offset(expert) - size_class.start) % self.vram_slab_bytes
        slab_offset = cache.offset(expert) - within
        if slab_offset not in cached.slabs:
            cached.slabs[slab_offset] = self._free_slabs.pop()
        slab = cached.slabs[slab_offset]
        tensors = cached.model.store.blocks.layouts[expert].placed
        is_staged = await self._stage(cached, expert)
        if is_staged:
            gpu, address = self._slabs[slab]
            await asyncio.wrap_future(self._thread.submit(_upload, gpu, address + within, cached, tensors))
        if cache not in self._cached_models:  # its model has been unloaded meanwhile
            return False
        if is_staged:
            cached.model.arena.vram.publish(expert, slab * self.vram_slab_bytes + within)
            cached.model.cache.is_in_vram[expert] = True
        else:
            cache.vacate(expert)
        return is_staged

    async def _stage(self, cached: _CachedModel, expert: int) -> bool:
        """Read an expert into the staging buffer. A drive that hangs or fails pauses only its own model."""
        cached.cache.is_paused = True
        cached.staging_task = asyncio.create_task(self._read(cached, expert))
        done, _ = await asyncio.wait([cached.staging_task], timeout=sources.STALL_SECONDS)
        return bool(done) and cached.staging_task.result() and cached.cache in self._cached_models

    async def _read(self, cached: _CachedModel, expert: int) -> bool:
        loop = asyncio.get_running_loop()
        cached.handle = ReadHandle(Priority.WARM_UP, may_stripe=False)
        pause_seconds = 0.0
        try:
            if cached.cache in self._cached_models:
                await cached.model.stage_expert(expert, cached.handle)
                return True
        except AbandonedError as abandoned:
            await asyncio.wait([abandoned.ended])
        except (ColibriError, OSError) as error:  # a client that needs this expert will be told the same
            log.warning("an expert is left out of VRAM for now: %s", sources.explain_read(error))
            cached.cache.is_eligible[expert] = False
            pause_seconds = sources.STALL_SECONDS
            loop.call_later(RETRY_SECONDS, self._allow, cached.cache, expert)
        finally:
            cached.handle = None
            if pause_seconds:
                loop.call_later(pause_seconds, self._resume, cached.cache)
            else:
                self._resume(cached.cache)
        return False

    def _resume(self, cache: VramExpertCache) -> None:
        cache.is_paused = False
        self._wake_if_in_use(cache)

    def _allow(self, cache: VramExpertCache, expert: int) -> None:
        cache.is_eligible[expert] = True
        self._wake_if_in_use(cache)

    def _wake_if_in_use(self, cache: VramExpertCache) -> None:
        if cache.ram_cache.users:  # or a damaged expert would be tried for ever
            self.wake()

    def audit(self) -> None:
        self.promotion.audit()
        taken = [slab for cached in self._cached_models.values() for slab in cached.slabs.values()]
        assert sorted(taken + self._free_slabs) == list(range(len(self._slabs))), "a slab is lost or doubled"
        for cache, cached in self._cached_models.items():
            is_published = cached.model.arena.vram.residency
            assert (is_published == cached.model.cache.is_in_vram).all(), "RAM's policy is wrong about VRAM"
            assert (cache.slots[is_published] >= 0).all(), "an expert in VRAM has no slot"

    # The `MemoryBackend` methods, through which the VRAM placement acts.

    def evict(self, cache: ExpertCache, expert: int) -> None:
        model = self._cached_models[cache].model
        model.arena.vram.unpublish(expert)
        model.cache.is_in_vram[expert] = False

    def free(self, cache: ExpertCache, offset: int, nbytes: int) -> None:
        self._free_slabs.append(self._cached_models[cache].slabs.pop(offset))

    def drop(self, cache: ExpertCache) -> None:
        for expert in np.flatnonzero(cache.slots >= 0).tolist():
            self.evict(cache, expert)
        cached = self._cached_models.pop(cache)
        self._free_slabs += cached.slabs.values()
        if cached.handle:
            self._readers.change(cached.handle, Priority.CANCELLED)
        self._thread.submit(_unpin, self._slabs[0][0], cached)


def _upload(gpu: Gpu, slot: int, cached: _CachedModel, tensors: dict[str, protocol.Placed]) -> None:
    source = cached.staging.ctypes.data
    with gpu:
        if not cached.is_page_locked:
            gpu.pin(source, len(cached.staging))
            cached.is_page_locked = True
        for name, offset in slot_for(tensors).offsets.items():
            gpu.upload(slot + offset, source + tensors[name].offset, tensors[name].nbytes)
        gpu.wait()


def _unpin(gpu: Gpu, cached: _CachedModel) -> None:
    if cached.is_page_locked:
        with suppress(GpuError), gpu:
            gpu.unpin(cached.staging.ctypes.data)
