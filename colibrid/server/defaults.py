"""The defaults that `colibrid set` stores. They belong to a name, so two names for the same weights may differ."""

import asyncio

from colibrid.common.model_defaults import ModelDefaults
from colibrid.formats.context import require_context
from colibrid.formats.folders import documents_for
from colibrid.ipc import protocol
from colibrid.server.registry import Registry
from colibrid.storage.index import Index, Record


class Defaults:
    def __init__(self, index: Index, registry: Registry) -> None:
        self._index = index
        self._registry = registry

    def read(self, name: str) -> ModelDefaults:
        return self._index.defaults(name)

    async def change(self, record: Record, request: protocol.SetDefaults) -> ModelDefaults:
        name = record.name
        if request.changes.context:
            manifest = await self._registry.manifest(record)
            documents = await asyncio.to_thread(documents_for, manifest)
            require_context(documents["config.json"], request.changes.context, name)
        kept = {key: value for key, value in self.read(name).values().items() if key not in request.cleared}
        changed = ModelDefaults(**kept | request.changes.values())
        self._index.put_defaults(name, changed)
        return changed
