"""The models that requests are using. One that is attached pins its dense weights, so an idle one is let go."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from colibri_client.api.batcher import Batcher
from colibri_client.api.refusals import refusal_for, stopping
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start

A = TypeVar("A", bound=protocol.Message)

IDLE_SECONDS, CLOSE_SECONDS = 60, 3


class Loading(NamedTuple):
    socket: Path | None
    context: int | None
    threads: int | None
    prefill_chunk: int | None
    parallel: int


class Fleet:
    """For the event loop's thread."""

    def __init__(self, loading: Loading, first: Runner | None) -> None:
        self.batchers: dict[str, Batcher] = {}
        self.threads = loading.threads or default_threads()
        self.socket, self.default = loading.socket, first.name if first else None
        self._loading, self._users, self._is_closed = loading, Counter[str](), False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if first:
            self.batchers[first.name] = Batcher(lambda: first, loading.parallel)
            self._rest(first.name)

    async def ask(
        self, question: protocol.Question, kind: type[A], connect: Callable[[Path | None], Connection] | None = None
    ) -> A:
        def ask() -> A:
            with (connect or connect_or_start)(self.socket) as connection:
                return connection.ask(question, kind)

        try:
            return await asyncio.to_thread(ask)
        except ColibriError as error:
            raise refusal_for(error, 503) from error

    async def name_of(self, model: str) -> str:
        """Only the daemon's list is looked at: a request can't make us open a path or download anything."""
        if (wanted := model[:200] or self.default) is not None and wanted in self.batchers:
            return wanted
        return (await self.ask(protocol.Find(wanted), protocol.ModelInfo)).name

    @asynccontextmanager
    async def use(self, model: str) -> AsyncIterator[tuple[Runner, Batcher]]:
        name = await self.name_of(model)
        if self._is_closed:
            raise stopping()
        if (known := self.batchers.get(name)) and known.loaded.done() and known.loaded.exception():
            self._let_go(name)
        batcher = self.batchers.get(name) or self._start(name)
        self._users[name] += 1
        if timer := self._timers.pop(name, None):
            timer.cancel()
        try:
            yield await asyncio.shield(asyncio.wrap_future(batcher.loaded)), batcher
        finally:
            self._users[name] -= 1
            if not self._users[name] and name in self.batchers:
                self._rest(name)

    def _start(self, name: str) -> Batcher:
        idle, loading = [self._let_go(other) for other in list(self._timers)], self._loading

        def load() -> Runner:
            for other in idle:  # their memory may be needed
                other.join()
            runner = Runner(name, loading.socket, None, loading.threads, loading.prefill_chunk, may_add=False)
            runner.limit_context(loading.context)
            return runner

        self.batchers[name] = Batcher(load, loading.parallel)
        return self.batchers[name]

    def _rest(self, name: str) -> None:
        self._timers[name] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._let_go, name)

    def _let_go(self, name: str) -> Batcher:
        if timer := self._timers.pop(name, None):
            timer.cancel()
        (batcher := self.batchers.pop(name)).close()
        return batcher

    async def close(self) -> None:
        self._is_closed = True
        for batcher in [self._let_go(name) for name in list(self.batchers)]:
            await asyncio.to_thread(batcher.join, CLOSE_SECONDS)
