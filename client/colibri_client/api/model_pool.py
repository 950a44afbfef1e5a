"""The models that the server has loaded. A loaded model pins its dense weights in RAM, so idle ones are unloaded."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from colibri_client.api.errors import ApiError, api_error_for, stopping
from colibri_client.api.model_thread import ModelThread
from colibri_client.distributed import runner_class
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.machine import default_threads
from colibrid.common.tasks import KINDS, Task, require_task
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
    cluster: bool = False


class ModelPool:
    """Use it only from the event loop's thread."""

    def __init__(self, options: LoadOptions, first: Runner | None) -> None:
        self.loaded: dict[str, ModelThread] = {}
        self.threads = options.threads or default_threads()
        self.socket = options.socket
        self.first_name = first.name if first else None
        self._first_task = first.task if first else None
        self.default = self.first_name if self._first_task == "generation" else None
        self._tasks: dict[str, Task] = {first.name: first.task} if first else {}  # of the loaded models
        self.options = options
        self._users = Counter[str]()
        self._is_closed = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if first:
            self.loaded[first.name] = ModelThread(lambda: first, options.parallel)
            self._start_idle_timer(first.name, IDLE_SECONDS)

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
        return (await self._find(model, "generation"))[0]

    async def _find(self, model: str, default_task: Task) -> tuple[str, Task]:
        """Only the daemon's list is looked at: a request can't make us open a path or download anything."""
        wanted = model[:200] or await self._default_for(default_task)
        if wanted is not None and wanted in self.loaded:
            return wanted, self._tasks[wanted]
        try:
            found = await self.ask(protocol.Find(wanted), protocol.ModelInfo)
        except ApiError as error:
            untagged = model[:200].removesuffix(LATEST_TAG)
            if error.status != 404 or untagged in ("", model[:200]):
                raise
            found = await self.ask(protocol.Find(untagged), protocol.ModelInfo)
        return found.name, found.task

    async def _default_for(self, task: Task) -> str | None:
        """The model that the server was started with, if it does this task. None leaves the choice to the daemon."""
        if task == self._first_task:
            return self.first_name
        if task == "generation":
            return None
        status = await self.ask(protocol.GetStatus(), protocol.Status)
        names = [each.name for each in status.models if each.task == task]
        if len(names) != 1:
            choices = f"Registered: {', '.join(names)}" if names else "`colibrid pull` gets one"
            raise UnknownModelError(f"name {KINDS[task]}. {choices}")
        return names[0]

    @asynccontextmanager
    async def use(
        self, model: str, task: Task | None = None, idle_seconds: float | None = None
    ) -> AsyncIterator[tuple[Runner, ModelThread]]:
        """Load the model if need be, and keep it loaded until the block ends, and for `idle_seconds` more.

        With a task, a model that does another is refused before it is loaded.
        """
        name, its_task = await self._find(model, task or "generation")
        require_task(name, its_task, task or its_task)
        if self._is_closed:
            raise stopping()
        known = self.loaded.get(name)
        if known and known.loaded.done() and known.loaded.exception():
            self._unload(name)
        thread = self.loaded.get(name) or self._start(name, its_task)
        self._users[name] += 1
        if timer := self._timers.pop(name, None):
            timer.cancel()
        try:
            runner = await asyncio.shield(asyncio.wrap_future(thread.loaded))
            await asyncio.to_thread(runner.refresh_defaults)
            yield runner, thread
        finally:
            self._users[name] -= 1
            if not self._users[name] and name in self.loaded:
                self._start_idle_timer(name, IDLE_SECONDS if idle_seconds is None else idle_seconds)

    def unload_if_idle(self, name: str) -> None:
        if name in self._timers:
            self._unload(name)

    def _start(self, name: str, task: Task) -> ModelThread:
        """Idle models of its task make way for it. Retrieval alternates tasks, so others do only if it fails."""
        replaced = [self._unload(other) for other in list(self._timers) if self._tasks[other] == task]
        loop = asyncio.get_running_loop()
        options = self.options

        async def unload_idle() -> list[ModelThread]:
            return [self._unload(other) for other in list(self._timers) if other != name]

        def load_after(unloaded: list[ModelThread]) -> Runner:
            for other in unloaded:  # their memory may be needed
                other.join()
            runner = runner_class(options.cluster)(
                name, options.socket, None, options.threads, options.prefill_chunk, may_add=False
            )
            runner.limit_context(options.context)
            return runner

        def load() -> Runner:
            try:
                return load_after(replaced)
            except ColibriError:
                others = asyncio.run_coroutine_threadsafe(unload_idle(), loop).result()
                if not others:
                    raise
            return load_after(others)

        self.loaded[name] = ModelThread(load, options.parallel)
        self._tasks[name] = task
        return self.loaded[name]

    def _start_idle_timer(self, name: str, seconds: float) -> None:
        self._timers[name] = asyncio.get_running_loop().call_later(seconds, self._unload, name)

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
