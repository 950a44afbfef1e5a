"""One request for an answer: its place in the queue, its job, and its reply."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from colibri_client.api.batcher import Batcher, Job
from colibri_client.api.bodies import Uploads
from colibri_client.api.fleet import Fleet
from colibri_client.api.guard import caller_of
from colibri_client.api.latest import LatestAnswers
from colibri_client.api.metrics import Metrics
from colibri_client.api.questions import Defaults, Writer
from colibri_client.api.refusals import RefusalError, refusal_for
from colibri_client.api.reply import CHECK_SECONDS, Reply
from colibri_client.api.requests import Body, parse_request
from colibri_client.chat.context import CountingLimit
from colibri_client.engine.answer import Answer
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import FullPiece, timings

log = logging.getLogger(__name__)

T = TypeVar("T")

# Templates, tokenizers and grammars take time, which the event loop doesn't have. More threads would slow the kernels.
PREPARING_THREADS = 2


class Desk:
    """What all requests share. `places` counts those that are being answered too."""

    def __init__(self, fleet: Fleet, defaults: Defaults, places: int) -> None:
        self.fleet, self.defaults, self.metrics, self.latest = fleet, defaults, Metrics(fleet), LatestAnswers()
        self.uploads, self._places, self._taken = Uploads(), places, 0
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "colibri-requests")

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._taken >= self._places:
            raise RefusalError(429, f"the queue is full: --parallel and --queue allow {self._places}. Try again later")
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    async def prepare(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    @asynccontextmanager
    async def prompt(self, request: Request, kind: type[Body]) -> AsyncIterator[tuple[Runner, list[int]]]:
        """For a request that wants only its tokens."""
        text = await self.uploads.read(request)
        with self.place():
            body = await self.prepare(lambda: parse_request(text, kind))
            async with self.fleet.use(body.model) as (runner, _):
                limit = CountingLimit.beside(runner.context)
                yield runner, await self.prepare(lambda: body.question().prompt(runner, self.defaults, limit))


class Answering:
    """The ASGI application of one route."""

    def __init__(self, desk: Desk, kind: type[Body]) -> None:
        self._desk, self._kind = desk, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(scope, receive, send)
        try:
            text = await self._desk.uploads.read(Request(scope, receive))  # first, so a stalled one takes no place
            with self._desk.place():
                answering = self._answer(text, caller_of(scope), reply)
                await _until_one_ends(answering, reply.keep_alive(), reply.until_client_leaves())
        except (ClientDisconnect, TimeoutError):
            pass
        except Exception as error:
            refusal = refusal_for(error)
            log.info("%s: %d, %.500r", scope["path"], refusal.status, str(refusal))
            with suppress(TimeoutError):
                await reply.refuse(refusal)
        finally:
            self._desk.metrics.requests.labels(scope["path"], reply.status).inc()

    async def _answer(self, text: bytes, caller: str, reply: Reply) -> None:
        desk, started = self._desk, time.monotonic()
        body = await asyncio.to_thread(parse_request, text, self._kind)
        reply.expect(body.stream, CHECK_SECONDS)
        question = await desk.prepare(body.question)
        async with desk.fleet.use(body.model) as (runner, batcher):
            answer = await desk.prepare(lambda: question.answer(runner, desk.defaults, caller))
            writer = await desk.prepare(lambda: body.writer(runner, answer.report))
            reply.expect_answer(writer)
            with self._job(runner.name, batcher, answer, started) as pieces:
                await (self._stream if body.stream else self._collect)(pieces, writer, reply)

    @contextmanager
    def _job(self, model: str, batcher: Batcher, answer: Answer, started: float) -> Iterator[AsyncIterator[FullPiece]]:
        loop, queue, report = asyncio.get_running_loop(), asyncio.Queue[FullPiece | RefusalError](), answer.report

        def deliver(item: FullPiece | RefusalError) -> None:
            if not job.is_cancelled:
                loop.call_soon_threadsafe(queue.put_nowait, item)

        async def pieces() -> AsyncIterator[FullPiece]:
            while not isinstance(piece := await queue.get(), RefusalError):
                if tracked.first_token_seconds is None:
                    tracked.first_token_seconds = time.monotonic() - started
                    self._desk.metrics.first_piece.labels(model).observe(tracked.first_token_seconds)
                yield piece
                if piece.finish_reason:
                    return
            raise piece

        batcher.submit(job := Job(answer, deliver))
        tracked = self._desk.latest.begin(model, answer)
        try:
            yield pieces()
        finally:
            batcher.cancel(job)
            self._desk.latest.end(tracked)
            self._desk.metrics.count(model, report)
            counts = (report.prompt_tokens, report.cached_tokens, report.sampled_tokens, time.monotonic() - started)
            ending = report.finish_reason or "unfinished"
            log.info("%s: %d prompt tokens, %d cached, %d answered in %.2f s: %s", model, *counts, ending)
            log.debug(timings(report))

    @staticmethod
    async def _stream(pieces: AsyncIterator[FullPiece], writer: Writer, reply: Reply) -> None:
        async for piece in pieces:
            await reply.stream(writer.events(piece))
        await reply.end_stream()

    @staticmethod
    async def _collect(pieces: AsyncIterator[FullPiece], writer: Writer, reply: Reply) -> None:
        collected = [piece async for piece in pieces]
        await reply.end_with(await asyncio.to_thread(writer.whole, collected))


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
