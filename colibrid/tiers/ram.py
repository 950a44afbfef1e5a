"""The RAM tier: every model in memory, within one budget."""

import asyncio
import logging
from collections import defaultdict

import numpy as np

from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.formats.manifest import Manifest
from colibrid.policy.placement import Placement
from colibrid.policy.slabs import Shelf
from colibrid.sizes import format_flag, format_size
from colibrid.tiers.disk import Disks
from colibrid.tiers.fetching import Fetcher, Tenant
from colibrid.tiers.resident import ResidentModel
from colibrid.tiers.runs import lay_out

log = logging.getLogger(__name__)


class RamTier:
    def __init__(self, budget_bytes: int, disks: Disks) -> None:
        self.models: dict[str, ResidentModel] = {}  # by identity
        self.placement = Placement(budget_bytes, self)
        self.fetcher = Fetcher(self.placement)
        self._disks = disks
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def attach(self, manifest: Manifest) -> Tenant:
        async with self._changing[manifest.identity]:
            warm = self.models.get(manifest.identity)
            model = warm or ResidentModel(manifest, self._disks)
            self.models[manifest.identity] = model
            model.shelf.users += 1
            tenant = Tenant(model)
            try:
                self._require_room(model)
                if not warm:
                    await self.fetcher.admit(model)
                    tenant.bytes_read = await model.read_dense()
                elif not model.manifest.is_current():
                    model.manifest = manifest  # the same weights, moved or copied
            except ColibriError:
                model.shelf.users -= 1
                if not warm:
                    self._discard(model)
                raise
            self.fetcher.join(tenant)
            return tenant

    def detach(self, tenant: Tenant) -> None:
        tenant.model.shelf.users -= 1
        tenant.model.sweep()
        self.fetcher.leave(tenant)

    def _require_room(self, model: ResidentModel) -> None:
        in_use = [each.shelf for each in self.models.values() if each.shelf.users]
        needed, budget = Placement.minimum_bytes(in_use), self.placement.budget_bytes
        if needed > budget:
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
                await asyncio.wait(model.reads.values())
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

    async def copy_expert(self, manifest: Manifest, expert: int) -> protocol.ExpertCopy:
        """From the cache if it is there. Otherwise from disk, and the cache stays as it is."""
        layout, model = lay_out(manifest.experts[expert].matrices), self.models.get(manifest.identity)
        if model and model.arena.is_published(expert):
            memory = model.arena.bytes[model.shelf.offset(expert) :]
        else:
            memory = np.empty(layout.end, np.uint8)
            await self._disks.read(manifest, layout.runs, memory)
        return protocol.ExpertCopy(
            {
                name: protocol.MatrixCopy(each.encoding, each.shape, memory[each.offset :][: each.nbytes].tobytes())
                for name, each in layout.placed.items()
            }
        )

    def audit(self) -> None:
        self.placement.audit()
        for model in self.models.values():
            self.fetcher.audit(model)

    # What the placement decides.

    def _owner(self, shelf: Shelf) -> ResidentModel:
        return next(model for model in self.models.values() if model.shelf is shelf)

    def evict(self, shelf: Shelf, expert: int) -> None:
        self._owner(shelf).arena.withdraw(expert)

    def free(self, shelf: Shelf, offset: int, nbytes: int) -> None:
        self._owner(shelf).arena.free(offset, nbytes)

    def drop(self, shelf: Shelf) -> None:
        model = self.models.pop(self._owner(shelf).manifest.identity)
        model.arena.close()
        log.info("unloaded %s", model.manifest.folder)
