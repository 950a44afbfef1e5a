"""The registered models' vision towers. Each is looked for when it is asked for, so one may be added at any time."""

import asyncio
from contextlib import suppress

from colibrid.formats.manifest import Manifest
from colibrid.formats.towers.finding import find_tower
from colibrid.formats.towers.manifest import TowerManifest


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
