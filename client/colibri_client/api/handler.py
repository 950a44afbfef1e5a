"""Handling a request that generates text: reading it, queueing it, scheduling it and responding."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from colibri_client.api.access import caller_of
from colibri_client.api.bodies import Uploads
from colibri_client.api.errors import ApiError, api_error_for
from colibri_client.api.generation_request import Choice, Defaults, ResponseWriter, choices_for
from colibri_client.api.jobs import Jobs
from colibri_client.api.metrics import Metrics
from colibri_client.api.model_pool import ModelPool
from colibri_client.api.recent import RecentGenerations
from colibri_client.api.response_stream import CHECK_SECONDS, ResponseStream
from colibri_client.api.shared_fields import Body, parse_request
from colibri_client.chat.context import CountingLimit
from colibri_client.engine.generation import Generation
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import FullPiece

log = logging.getLogger(__name__)

T = TypeVar("T")
MakeWriter = Callable[[Runner, list[Choice]], ResponseWriter]

# Templates, tokenizers and grammars take time, which the event loop doesn't have. More threads would slow the kernels.
PREPARING_THREADS = 2


class ServerState:
    """What all requests share. `slots` is how many may be running or waiting at once."""

    def __init__(self, pool: ModelPool, defaults: Defaults, slots: int) -> None:
        self.pool = pool
        self.defaults = defaults
        self.metrics = Metrics(pool)
        self.recent = RecentGenerations()
        self.uploads = Uploads()
        self._slots = slots
        self._used_slots = 0
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "colibri-requests")

    @contextmanager
    def queue_slot(self) -> Iterator[None]:
        if self._used_slots >= self._slots:
            raise ApiError(429, f"the queue is full: --parallel and --queue allow {self._slots}. Try again later")
        self._used_slots += 1
        try:
            yield
        finally:
            self._used_slots -= 1

    async def prepare(self, work: Callable[[], T]) -> T:
        """Run slow work off the event loop."""
        return await asyncio.wrap_future(self._threads.submit(work))

    @asynccontextmanager
    async def prompt(self, request: Request, kind: type[Body]) -> AsyncIterator[tuple[Runner, list[int]]]:
        """For a request that wants only its tokens."""
        text = await self.uploads.read(request)
        with self.queue_slot():
            body = await self.prepare(lambda: parse_request(text, kind))
            async with self.pool.use(body.model) as (runner, _):
                limit = CountingLimit.beside(runner.context)
                yield runner, await self.prepare(lambda: body.to_requests()[0].prompt(runner, self.defaults, limit))


class GenerationHandler:
    """The ASGI application of one route."""

    def __init__(self, state: ServerState, kind: type[Body]) -> None:
        self._state = state
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = ResponseStream(scope, receive, send)
        try:
            text = await self._state.uploads.read(Request(scope, receive))  # first, so a stalled one takes no place
            with self._state.queue_slot():
                generating = self._generate(text, caller_of(scope), response)
                await _until_one_ends(generating, response.keep_alive(), response.until_client_leaves())
        except (ClientDisconnect, TimeoutError):
            pass
        except Exception as error:
            api_error = api_error_for(error)
            log.info("%s: %d, %.500r", scope["path"], api_error.status, str(api_error))
            with suppress(TimeoutError):
                await response.send_error(api_error)
        finally:
            self._state.metrics.requests.labels(scope["path"], response.status).inc()

    def _read(self, text: bytes, caller: str) -> tuple[Body, MakeWriter]:
        body = parse_request(text, self._kind)
        return body, body.writer

    async def _generate(self, text: bytes, caller: str, response: ResponseStream) -> None:
        body, make_writer = await asyncio.to_thread(self._read, text, caller)
        await self._answer(body, make_writer, caller, response)

    async def _answer(self, body: Body, make_writer: MakeWriter, caller: str, response: ResponseStream) -> None:
        state = self._state
        started = time.monotonic()
        response.expect(body.stream, CHECK_SECONDS)
        requests = await state.prepare(body.to_requests)
        async with state.pool.use(body.model, "generation", body.idle_seconds()) as (runner, thread):
            choices = await state.prepare(lambda: choices_for(requests, runner, state.defaults))

            def new_generation(index: int) -> Generation:
                return requests[index].new_generation(runner, state.defaults, caller, choices[index])

            async def generations() -> AsyncIterator[Generation]:
                """Each is made when its turn comes, since a grammar may be large."""
                for index in range(len(choices)):
                    generation = await state.prepare(functools.partial(new_generation, index))
                    if index == 0:  # That has checked the options, which all of them share.
                        response.expect_answer(writer)
                    yield generation

            writer = await state.prepare(lambda: make_writer(runner, choices))
            with closing(Jobs(thread, state.metrics, state.recent, started)) as jobs:
                if body.stream:
                    async for index, piece in jobs.pieces(generations()):
                        await response.stream(writer.events(index, piece))
                    await response.end_stream()
                else:
                    collected: list[list[FullPiece]] = [[] for _ in choices]
                    async for index, piece in jobs.pieces(generations()):
                        collected[index].append(piece)
                    await response.end_with(await asyncio.to_thread(writer.whole, collected))


async def _until_one_ends(*works: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
