"""The models that the server has loaded. A loaded model pins its dense weights in RAM, so idle ones are unloaded."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from colibri_client.api.errors import ApiError, api_error_for, stopping
from colibri_client.api.model_thread import ModelThread
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start

A = TypeVar("A", bound=protocol.Message)

IDLE_SECONDS = 60
CLOSE_SECONDS = 3
LATEST_TAG = ":latest"  # ollama's clients add it to a name that has no tag


class LoadOptions(NamedTuple):
    socket: Path | None
    context: int | None
    threads: int | None
    prefill_chunk: int | None
    parallel: int


class ModelPool:
    """Use it only from the event loop's thread."""

    def __init__(self, options: LoadOptions, first: Runner | None) -> None:
        self.loaded: dict[str, ModelThread] = {}
        self.threads = options.threads or default_threads()
        self.socket = options.socket
        self.default = first.name if first else None
        self._options = options
        self._users = Counter[str]()
        self._is_closed = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if first:
            self.loaded[first.name] = ModelThread(lambda: first, options.parallel)
            self._start_idle_timer(first.name)

    async def ask(
        self, request: protocol.Request, kind: type[A], connect: Callable[[Path | None], Connection] | None = None
    ) -> A:
        def ask() -> A:
            with (connect or connect_or_start)(self.socket) as connection:
                return connection.ask(request, kind)

        try:
            return await asyncio.to_thread(ask)
        except ColibriError as error:
            raise api_error_for(error, 503) from error

    async def name_of(self, model: str) -> str:
        """Only the daemon's list is looked at: a request can't make us open a path or download anything."""
        wanted = model[:200] or self.default
        if wanted is not None and wanted in self.loaded:
            return wanted
        try:
            return (await self.ask(protocol.Find(wanted), protocol.ModelInfo)).name
        except ApiError as error:
            untagged = model[:200].removesuffix(LATEST_TAG)
            if error.status != 404 or untagged in ("", model[:200]):
                raise
        return (await self.ask(protocol.Find(untagged), protocol.ModelInfo)).name

    @asynccontextmanager
    async def use(self, model: str) -> AsyncIterator[tuple[Runner, ModelThread]]:
        """Load the model if need be, and keep it loaded until the block ends."""
        name = await self.name_of(model)
        if self._is_closed:
            raise stopping()
        known = self.loaded.get(name)
        if known and known.loaded.done() and known.loaded.exception():
            self._unload(name)
        thread = self.loaded.get(name) or self._start(name)
        self._users[name] += 1
        if timer := self._timers.pop(name, None):
            timer.cancel()
        try:
            yield await asyncio.shield(asyncio.wrap_future(thread.loaded)), thread
        finally:
            self._users[name] -= 1
            if not self._users[name] and name in self.loaded:
                self._start_idle_timer(name)

    def _start(self, name: str) -> ModelThread:
        idle = [self._unload(other) for other in list(self._timers)]
        options = self._options

        def load() -> Runner:
            for other in idle:  # their memory may be needed
                other.join()
            runner = Runner(name, options.socket, None, options.threads, options.prefill_chunk, may_add=False)
            runner.limit_context(options.context)
            return runner

        self.loaded[name] = ModelThread(load, options.parallel)
        return self.loaded[name]

    def _start_idle_timer(self, name: str) -> None:
        self._timers[name] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._unload, name)

    def _unload(self, name: str) -> ModelThread:
        if timer := self._timers.pop(name, None):
            timer.cancel()
        thread = self.loaded.pop(name)
        thread.close()
        return thread

    async def close(self) -> None:
        self._is_closed = True
        for thread in [self._unload(name) for name in list(self.loaded)]:
            await asyncio.to_thread(thread.join, CLOSE_SECONDS)
