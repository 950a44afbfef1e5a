"""What the server tells of the registered models. None of it loads one: clients ask about all of them at once."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from colibri_client.api.model_pool import ModelPool
from colibri_client.chat.capabilities import Capabilities, capabilities_of
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol


class ListedModel(NamedTuple):
    info: protocol.ModelInfo
    context: int | None  # the tokens that this server allows it, if that is known


class Catalogue:
    def __init__(self, pool: ModelPool) -> None:
        self.started = datetime.now(UTC).replace(microsecond=0)  # stands in for a model's date
        self._pool = pool

    async def all(self) -> list[ListedModel]:
        """The server's default comes first, since many clients pick that one."""
        status = await self._pool.ask(protocol.GetStatus(), protocol.Status)
        infos = sorted(status.models, key=lambda info: (info.name != self._pool.default, info.task != "generation"))
        return [await self._listed(info) for info in infos]

    async def find(self, model: str) -> ListedModel:
        name = await self._pool.name_of(model)
        return await self._listed(await self._pool.ask(protocol.Find(name), protocol.ModelInfo))

    async def capabilities(self, name: str) -> Capabilities:
        found = await self._pool.ask(protocol.ReadDocuments(name), protocol.Documents)
        return await asyncio.to_thread(capabilities_of, found.documents)

    async def sees_images(self, name: str) -> bool:
        with suppress(ColibriError):  # A damaged tower is reported to whoever sends an image.
            return not (await self._pool.ask(protocol.FindTower(name), protocol.FoundTower)).absence
        return False

    async def _listed(self, info: protocol.ModelInfo) -> ListedModel:
        stored = await self._pool.ask(protocol.ReadDefaults(info.name), protocol.StoredDefaults)
        limits = (self._pool.options.context or stored.defaults.context, info.context)
        return ListedModel(info, min(filter(None, limits), default=None))
