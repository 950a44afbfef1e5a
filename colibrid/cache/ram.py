"""The RAM tier: every model in memory, within one budget."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from colibrid.cache.fetching import Fetcher
from colibrid.cache.resident import ResidentModel
from colibrid.cache.tenants import Tenant
from colibrid.cache.vram import VramTier
from colibrid.cache.vram_budget import NO_VRAM, Budget
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.manifest import Manifest
from colibrid.ipc import protocol
from colibrid.policy.heat import History
from colibrid.policy.placement import KV, Placement
from colibrid.policy.slabs import Shelf
from colibrid.storage.files import aligned_memory
from colibrid.storage.readers import Readers, Ticket, Urgency
from colibrid.storage.sources import STALL_SECONDS
from colibrid.storage.store import AbandonedError, Store

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A model as the daemon has it on record."""

    manifest: Manifest
    mirrors: list[str]
    history: History | None = None
    checksums: BlockChecksums | None = None


class RamTier:
    def __init__(
        self,
        budget_bytes: int,
        before_unload: Callable[[ResidentModel], None] = lambda _: None,
        kv: KV | None = None,
        vram: Budget = NO_VRAM,
    ) -> None:
        self.models: dict[str, ResidentModel] = {}  # by identity
        self.placement = Placement(budget_bytes, self, kv)
        self._readers, self._before_unload = Readers(), before_unload
        self.fetcher = Fetcher(self.placement, self._readers, self.models)
        self.vram = VramTier(vram, self._readers, self._reconsider)
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def attach(self, stored: Stored) -> Tenant:
        identity = stored.manifest.identity
        async with self._changing[identity]:
            warm = self.models.get(identity)
            model = warm or ResidentModel(
                await asyncio.to_thread(Blocks, stored.manifest), self._readers, self.vram.bay_bytes
            )
            self.models[identity] = model
            model.shelf.users += 1
            ticket = Ticket()
            try:
                self._require_room(model)
                await model.store.update(stored.manifest, stored.mirrors, stored.checksums)
                if not warm:
                    if stored.history:
                        model.shelf.heat.recall(stored.history)
                    await self.fetcher.wait_for_room(lambda: self.placement.admit(model.shelf))
                    await model.read_dense(ticket)
            except Exception:
                model.shelf.users -= 1
                if not warm:
                    self._discard(model)
                raise
            tenant = Tenant(model, ticket.bytes_read)
            self.fetcher.join(tenant)
            self._wake(model)
            self.vram.add(model)
            return tenant

    def leave_vram(self, tenant: Tenant) -> None:
        """While it is attached, the experts in VRAM are needed in RAM too."""
        if tenant.uses_vram:
            tenant.uses_vram = False
            tenant.model.shelf.users_without_vram += 1
            if tenant.model.shelf.is_in_vram.any():
                self._reconsider()

    def _reconsider(self) -> None:
        """RAM's copies of what is in VRAM give way to the next hottest experts."""
        self.placement.pin()
        for model in self.models.values():
            if not model.is_resting:
                model.plan_warm_up()
        self.fetcher.serve()

    async def update(self, stored: Stored) -> None:
        """A model that is in memory starts using new mirrors at once."""
        async with self._changing[stored.manifest.identity]:
            if model := self.models.get(stored.manifest.identity):
                await model.store.update(stored.manifest, stored.mirrors, stored.checksums)

    def _wake(self, model: ResidentModel) -> None:
        model.used_at, model.is_resting = time.monotonic(), False
        model.plan_warm_up()
        self.fetcher.serve()

    def learn(self, model: ResidentModel, routed: protocol.Routed) -> None:
        if routed.is_survey:
            model.shelf.heat.forget_expected()
        elif routed.experts:
            self.placement.learn(model.shelf, routed.tokens, routed.experts, routed.counts)
            self.vram.stir()
        model.used_at = time.monotonic()
        if model.is_resting:
            self._wake(model)
        model.sweep()

    def rest(self, idle_seconds: float) -> None:
        """Unload the models that have gone unused. One with a client attached keeps its dense weights."""
        for identity, model in list(self.models.items()):
            if time.monotonic() - model.used_at < idle_seconds or model.reads or self._changing[identity].locked():
                continue
            if not model.shelf.users:
                self._discard(model)
            elif not model.is_resting:
                model.is_resting = True
                self.placement.empty(model.shelf)
                log.info("gave back the experts of %s, which is idle", model.manifest.folder)

    def detach(self, tenant: Tenant) -> None:
        tenant.model.shelf.users -= 1
        tenant.model.shelf.users_without_vram -= not tenant.uses_vram
        self.vram.stir()
        tenant.model.used_at = time.monotonic()
        tenant.model.sweep()
        self.fetcher.leave(tenant)

    @property
    def kv_limit_bytes(self) -> int:
        """For the KV state of all answers in progress."""
        in_use = [each.shelf for each in self.models.values() if each.shelf.users]
        return self.placement.budget_bytes - Placement.weight_bytes(in_use)

    def _require_room(self, model: ResidentModel) -> None:
        in_use = [each.shelf for each in self.models.values() if each.shelf.users]
        needed, budget = Placement.minimum_bytes(in_use, self.placement.kv.live_bytes), self.placement.budget_bytes
        # One that is in use already can share what is there, or be told the numbers when its conversation won't fit.
        if needed > budget and model.shelf.users == 1:
            others = " beside the other models in use" if len(in_use) > 1 else ""
            raise ColibriError(
                f"this model needs a budget of at least {format_size(needed)}{others}, and the daemon has "
                f"{format_size(budget)}. Its dense weights take {format_size(model.shelf.fixed_bytes)}. "
                f"Run `colibrid stop`, then `colibrid serve --detach --ram {format_flag(needed)}` or more"
            )

    async def unload(self, identity: str) -> bool:
        """False if a client is attached."""
        async with self._changing[identity]:
            while (model := self.models.get(identity)) and not model.shelf.users and model.reads:
                model.to_warm.clear()
                for read in model.reads.values():
                    self._readers.change(read.ticket, Urgency.CANCELLED)
                tasks = [read.task for read in model.reads.values()]
                if not (await asyncio.wait(tasks, timeout=2 * STALL_SECONDS))[0]:
                    raise ColibriError(f"reads from {model.manifest.folder} have not ended. Try again when they have")
            if model and not model.shelf.users:
                self._discard(model)
            return identity not in self.models

    def drop_idle_except(self, identities: set[str]) -> None:
        for identity, model in list(self.models.items()):
            if identity not in identities and not model.shelf.users and not model.reads:
                self._discard(model)

    def _discard(self, model: ResidentModel) -> None:
        if model.shelf in self.placement.shelves:
            self.placement.remove(model.shelf)
        else:
            self.drop(model.shelf)

    async def copy_expert(self, stored: Stored, expert: int) -> protocol.ExpertCopy:
        """From the cache if it is there. Otherwise from disk, and the cache stays as it is."""
        model = self.models.get(stored.manifest.identity)
        store = model.store if model else Store(await asyncio.to_thread(Blocks, stored.manifest), self._readers)
        layout = store.blocks.layouts[expert]
        try:
            if model and model.arena.ram.is_published(expert):
                memory = model.arena.bytes[model.shelf.offset(expert) :].data
            else:
                await (
                    self.update(stored) if model else store.update(stored.manifest, stored.mirrors, stored.checksums)
                )
                memory = await _read_apart(store, expert)
        finally:
            if not model:
                store.close()
        return protocol.ExpertCopy(
            {
                name: protocol.MatrixCopy(each.encoding, each.shape, bytes(memory[each.offset :][: each.nbytes]))
                for name, each in layout.placed.items()
            }
        )

    def audit(self) -> None:
        self.placement.audit()
        self.vram.audit()
        for model in self.models.values():
            self.fetcher.audit(model)

    # What the placement decides.

    def _owner(self, shelf: Shelf) -> ResidentModel:
        return next(model for model in self.models.values() if model.shelf is shelf)

    def evict(self, shelf: Shelf, expert: int) -> None:
        self._owner(shelf).arena.ram.withdraw(expert)

    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None:
        self._owner(shelf).arena.free(offset, nbytes)

    def drop(self, shelf: Shelf) -> None:
        model = self.models.pop(self._owner(shelf).manifest.identity)
        self._before_unload(model)
        model.to_warm.clear()
        self.vram.remove(model)
        self.vram.stir()
        model.close()
        log.info("unloaded %s", model.manifest.folder)


async def _read_apart(store: Store, expert: int) -> memoryview:
    while True:
        with suppress(AbandonedError):
            memory = aligned_memory(store.blocks.layouts[expert].end)
            await store.read_expert(expert, memory, Ticket(), lambda *_: None)
            return memory
