"""The registered models' vision towers. Each is looked for when it is asked for, so one may be added at any time."""

import asyncio
from contextlib import suppress

from colibrid.cache.ram import RamTier
from colibrid.cache.resident import expert_cache_for
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size
from colibrid.formats.blocks import Blocks
from colibrid.formats.towers.finding import find_tower
from colibrid.formats.towers.manifest import NoTowerError, TowerManifest
from colibrid.ipc.protocol import DEFAULT_MAX_IMAGE_TOKENS, FoundTower
from colibrid.policy.placement import Placement
from colibrid.policy.slabs import ExpertCache
from colibrid.server.registry import Registry
from colibrid.storage.index import Record

_STATE_MARGIN = 2  # for padded heads, and for the share of the room that one client may take


def _shortfall_of(tower: TowerManifest, model: list[ExpertCache], budget_bytes: int) -> str:
    """Why it could never run beside its model, on an image of the usual largest size. Empty if it can."""
    config = tower.config
    patches = min(DEFAULT_MAX_IMAGE_TOKENS * config.merge**2, config.max_pixels // config.patch**2)
    if config.kind == "gemma4":
        patches = config.tokens * config.merge**2
    needed = Placement.minimum_bytes([*model, expert_cache_for(Blocks(tower))])
    needed += _STATE_MARGIN * patches * tower.kv_token_bytes()
    if needed <= budget_bytes:
        return ""
    return (
        f"with its vision tower the model needs {format_size(needed)}, and the daemon has {format_size(budget_bytes)}. "
        f"Run `colibrid stop`, then `colibrid serve --detach --ram {format_flag(needed)}` or more"
    )


class Towers:
    def __init__(self, registry: Registry, ram: RamTier) -> None:
        self._registry = registry
        self._ram = ram
        self._known: dict[str, TowerManifest] = {}  # by their model's identity

    async def find(self, record: Record) -> TowerManifest:
        model = await self._registry.manifest(record)
        known = self._known.get(model.identity)

        def read() -> TowerManifest:
            with suppress(OSError):
                if known and known.has_same_stamps() and known.has_same_headers():
                    return known
            return find_tower(model)

        self._known[model.identity] = tower = await asyncio.to_thread(read)
        self._ram.tower_owners[tower.identity] = model.identity
        return tower

    async def describe(self, record: Record) -> FoundTower:
        try:
            tower = await self.find(record)
        except NoTowerError as error:
            return FoundTower(None, absence=str(error))
        caches = [model.cache for model in self._ram.models_of(record.identity) if model.cache.users]
        shortfall = await asyncio.to_thread(_shortfall_of, tower, caches, self._ram.placement.budget_bytes)
        return FoundTower(tower.config, tower.identity, shortfall)

    async def forget(self, record: Record) -> None:
        """Its checksums, with its model's last name. Another model that shares the file records them anew."""
        if self._registry.names_at(record.path) == [record.name]:
            with suppress(ColibriError, OSError):
                await asyncio.to_thread(self._registry.checksums.forget, (await self.find(record)).path)
