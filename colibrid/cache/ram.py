"""The RAM tier: every model in memory, within one budget."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from colibrid.cache.clients import AttachedClient
from colibrid.cache.fetching import Fetcher
from colibrid.cache.resident import ResidentModel
from colibrid.cache.vram import VramTier
from colibrid.cache.vram_budget import NO_VRAM, VramBudget
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.manifest import Manifest
from colibrid.formats.stages import StageBlocks, stage_identity, whole_identity
from colibrid.ipc import protocol
from colibrid.policy.heat import History
from colibrid.policy.placement import KVPool, Placement
from colibrid.policy.slabs import ExpertCache
from colibrid.storage.files import aligned_memory
from colibrid.storage.readers import Priority, Readers, ReadHandle
from colibrid.storage.reads import AbandonedError
from colibrid.storage.sources import STALL_SECONDS
from colibrid.storage.store import Store

log = logging.getLogger(__name__)


class StoredModel(NamedTuple):
    """A model as the daemon has it on record."""

    manifest: Manifest
    mirrors: list[str]
    history: History | None = None
    checksums: BlockChecksums | None = None
    layers: range | None = None  # of a pipeline stage

    @property
    def identity(self) -> str:
        return stage_identity(self.manifest.identity, self.layers) if self.layers else self.manifest.identity

    def blocks(self) -> Blocks:
        whole = Blocks(self.manifest, self.checksums)
        return StageBlocks(whole, self.layers) if self.layers else whole


class RamTier:
    def __init__(
        self,
        budget_bytes: int,
        before_unload: Callable[[ResidentModel], None] = lambda _: None,
        kv: KVPool | None = None,
        vram: VramBudget = NO_VRAM,
    ) -> None:
        self.models: dict[str, ResidentModel] = {}  # by identity
        self.tower_owners: dict[str, str] = {}  # the identity of each vision tower's model, by its own
        self.placement = Placement(budget_bytes, self, kv)
        self._readers = Readers()
        self._before_unload = before_unload
        self.fetcher = Fetcher(self.placement, self._readers, self.models)
        self.vram = VramTier(vram, self._readers, self._rebalance)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def models_of(self, identity: str) -> list[ResidentModel]:
        """The whole model and its stages, as far as they are in memory."""
        return [model for key, model in self.models.items() if whole_identity(key) == identity]

    def towers_of(self, identity: str) -> list[ResidentModel]:
        return [model for key, model in self.models.items() if self.tower_owners.get(key) == identity]

    async def attach(self, stored: StoredModel) -> AttachedClient:
        identity = stored.identity
        async with self._locks[identity]:
            model = self.models.get(identity)
            was_loaded = model is not None
            if model is None:
                blocks = await asyncio.to_thread(stored.blocks)
                model = ResidentModel(blocks, self._readers, self.vram.vram_slab_bytes)
            self.models[identity] = model
            model.cache.users += 1
            handle = ReadHandle()
            try:
                self._require_room(model)
                await model.store.update(stored.manifest, stored.mirrors, stored.checksums)
                if not was_loaded:
                    if stored.history:
                        model.cache.heat.restore(stored.history._replace(rates=stored.history.rates[model.numbers]))
                    await self.fetcher.wait_for_room(lambda: self.placement.admit(model.cache))
                    await model.read_dense(handle)
                await self.vram.add(model)
            except Exception:
                model.cache.users -= 1
                if not was_loaded:
                    self._discard(model)
                raise
            client = AttachedClient(model, handle.bytes_read)
            self.fetcher.join(client)
            self._wake(model)
            return client

    def use_vram(self, client: AttachedClient, is_used: bool) -> None:
        """While a client that doesn't use VRAM is attached, the experts in VRAM are needed in RAM too."""
        if is_used != client.uses_vram:
            client.uses_vram = is_used
            client.model.cache.users_without_vram += -1 if is_used else 1
            if client.model.cache.is_in_vram.any():
                self._rebalance()

    def _rebalance(self) -> None:
        """After VRAM's contents change, replace RAM's redundant copies with the next hottest experts."""
        self.placement.pin()
        for model in self.models.values():
            if not model.is_idle:
                model.plan_warm_up()
        self.fetcher.serve()

    async def update(self, stored: StoredModel) -> None:
        """A model that is in memory starts using new mirrors at once."""
        for identity in self._identities_of(stored.manifest.identity):
            async with self._locks[identity]:
                if model := self.models.get(identity):
                    await model.store.update(stored.manifest, stored.mirrors, stored.checksums)

    def _identities_of(self, identity: str) -> set[str]:
        return {identity, *(model.manifest.identity for model in self.models_of(identity))}

    def _wake(self, model: ResidentModel) -> None:
        model.used_at = time.monotonic()
        model.is_idle = False
        model.plan_warm_up()
        self.fetcher.serve()

    def learn(self, model: ResidentModel, routed: protocol.RoutingReport) -> None:
        if routed.is_profiling:
            model.cache.heat.clear_predictions()
        elif routed.experts:
            self.placement.learn(model.cache, routed.tokens, routed.experts, routed.counts)
            self.vram.wake()
        model.used_at = time.monotonic()
        if model.is_idle:
            self._wake(model)
        if not model.has_planned_rest:  # only now, since some clients attach just to look at a model
            model.plan_rest(self.placement.budget_bytes - self.placement.used_bytes)
            self.fetcher.serve_soon()

    def unload_idle(self, idle_seconds: float) -> None:
        """Unload the models that have gone unused. One with a client attached keeps its dense weights."""
        for identity, model in list(self.models.items()):
            if time.monotonic() - model.used_at < idle_seconds or model.reads or self._locks[identity].locked():
                continue
            if not model.cache.users:
                self._discard(model)
            elif not model.is_idle:
                model.is_idle = True
                model.to_warm.clear()
                self.placement.empty(model.cache)
                log.info("gave back the experts of %s, which is idle", model.manifest.folder)

    def detach(self, client: AttachedClient) -> None:
        client.model.cache.users -= 1
        if not client.uses_vram:
            client.model.cache.users_without_vram -= 1
        self.vram.wake()
        client.model.used_at = time.monotonic()
        client.model.free_stray_pages()
        self.fetcher.leave(client)

    @property
    def kv_limit_bytes(self) -> int:
        """The most that the KV state of all running sequences may take."""
        in_use = [each.cache for each in self.models.values() if each.cache.users]
        return self.placement.budget_bytes - Placement.weight_bytes(in_use)

    def _require_room(self, model: ResidentModel) -> None:
        in_use = [each.cache for each in self.models.values() if each.cache.users]
        needed = Placement.minimum_bytes(in_use, self.placement.kv.live_bytes)
        budget = self.placement.budget_bytes
        # A second client of a model needs no more weights. If its conversation won't fit, it is told so later.
        if needed > budget and model.cache.users == 1:
            others = " beside the other models in use" if len(in_use) > 1 else ""
            raise ColibriError(
                f"this model needs a budget of at least {format_size(needed)}{others}, and the daemon has "
                f"{format_size(budget)}. Its dense weights take {format_size(model.cache.fixed_bytes)}. "
                f"Run `colibrid stop`, then `colibrid serve --detach --ram {format_flag(needed)}` or more"
            )

    async def unload(self, identity: str) -> bool:
        """With its stages and its tower. False if a client is attached."""
        for each in [*self._identities_of(identity), *(x.manifest.identity for x in self.towers_of(identity))]:
            await self._unload(each)
        return not self.models_of(identity) and not self.towers_of(identity)

    async def _unload(self, identity: str) -> None:
        async with self._locks[identity]:
            while (model := self.models.get(identity)) and not model.cache.users and model.reads:
                model.to_warm.clear()
                self._readers.change([read.handle for read in model.reads.values()], Priority.CANCELLED)
                if not await _any_read_ends(model, 2 * STALL_SECONDS):
                    raise ColibriError(f"reads from {model.manifest.folder} have not ended. Try again when they have")
            if model and not model.cache.users:
                self._discard(model)

    def drop_idle_except(self, identities: set[str]) -> None:
        for identity, model in list(self.models.items()):
            owner = self.tower_owners.get(identity) or whole_identity(identity)
            if owner not in identities and not model.cache.users and not model.reads:
                self._discard(model)

    def _discard(self, model: ResidentModel) -> None:
        if model.cache in self.placement.caches:
            self.placement.remove(model.cache)
        else:
            self.drop(model.cache)

    async def copy_expert(self, stored: StoredModel, expert: int) -> protocol.ExpertCopy:
        """From the cache if it is there. Otherwise from disk, and the cache stays as it is."""
        model = self.models.get(stored.manifest.identity)
        store = model.store if model else Store(await asyncio.to_thread(Blocks, stored.manifest), self._readers)
        layout = store.blocks.layouts[expert]
        try:
            if model and model.arena.ram.is_published(expert):
                memory = model.arena.bytes[model.cache.offset(expert) :].data
            else:
                if model:
                    await self.update(stored)
                else:
                    await store.update(stored.manifest, stored.mirrors, stored.checksums)
                memory = await _read_uncached(store, expert)
        finally:
            if not model:
                store.close()
        matrices = {}
        for name, placed in layout.placed.items():
            data = bytes(memory[placed.offset : placed.offset + placed.nbytes])
            matrices[name] = protocol.MatrixCopy(placed.encoding, placed.shape, data)
        return protocol.ExpertCopy(matrices)

    def audit(self) -> None:
        self.placement.audit()
        self.vram.audit()
        for model in self.models.values():
            self.fetcher.audit(model)

    # The `MemoryBackend` methods, through which the placement acts.

    def _owner(self, cache: ExpertCache) -> ResidentModel:
        return next(model for model in self.models.values() if model.cache is cache)

    def evict(self, cache: ExpertCache, expert: int) -> None:
        self._owner(cache).arena.ram.unpublish(expert)

    def free(self, cache: ExpertCache, offset: int, nbytes: int) -> None:
        self._owner(cache).arena.free(offset, nbytes)

    def drop(self, cache: ExpertCache) -> None:
        model = self.models.pop(self._owner(cache).manifest.identity)
        self._before_unload(model)
        model.to_warm.clear()
        self.vram.remove(model)
        self.vram.wake()
        model.close()
        log.info("unloaded %s", model.manifest.folder)


async def _any_read_ends(model: ResidentModel, seconds: float) -> bool:
    reads = set(model.reads.values())
    deadline = time.monotonic() + seconds
    while reads.issubset(model.reads.values()):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.005)
    return True


async def _read_uncached(store: Store, expert: int) -> memoryview:
    while True:
        with suppress(AbandonedError):
            memory = aligned_memory(store.blocks.layouts[expert].end)
            await store.read_expert(expert, memory, ReadHandle())
            return memory
