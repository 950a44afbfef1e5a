"""The registered models' vision towers. Each is looked for when it is asked for, so one may be added at any time."""

import asyncio
from contextlib import suppress

from colibrid.cache.resident import expert_cache_for
from colibrid.common.sizes import format_flag, format_size
from colibrid.formats.blocks import Blocks
from colibrid.formats.manifest import Manifest
from colibrid.formats.towers.finding import find_tower
from colibrid.formats.towers.manifest import TowerManifest
from colibrid.ipc.protocol import DEFAULT_MAX_IMAGE_TOKENS
from colibrid.policy.placement import Placement
from colibrid.policy.slabs import ExpertCache

_STATE_MARGIN = 2  # for padded heads, and for the share of the room that one client may take


def shortfall_of(tower: TowerManifest, model: list[ExpertCache], budget_bytes: int) -> str:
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
    def __init__(self) -> None:
        self._known: dict[str, TowerManifest] = {}  # by their model's identity

    async def find(self, model: Manifest) -> TowerManifest:
        known = self._known.get(model.identity)

        def read() -> TowerManifest:
            with suppress(OSError):
                if known and known.has_same_stamps() and known.has_same_headers():
                    return known
            return find_tower(model)

        self._known[model.identity] = tower = await asyncio.to_thread(read)
        return tower
