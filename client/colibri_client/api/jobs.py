"""A request's generations, one for each choice, as jobs of a model's scheduler."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator

from colibri_client.api.errors import api_error_for
from colibri_client.api.metrics import Metrics
from colibri_client.api.model_thread import ModelThread
from colibri_client.api.recent import RecentGenerations, TrackedGeneration
from colibri_client.engine.generation import Generation
from colibri_client.engine.scheduler import Failure, Job
from colibri_client.generation.report import FullPiece, timings

log = logging.getLogger(__name__)

_STATUS_BY_CAUSE = {"request": 400, "engine": 500, "daemon": 503}


class Jobs:
    """Use it from the event loop's thread, and close it, which cancels what is left."""

    def __init__(self, thread: ModelThread, metrics: Metrics, recent: RecentGenerations, started: float) -> None:
        self._thread = thread
        self._runner = thread.loaded.result()
        self._metrics = metrics
        self._recent = recent
        self._started = started
        self._arrived = asyncio.Queue[tuple[int, FullPiece | Failure]]()
        self._running: dict[int, tuple[Job, TrackedGeneration]] = {}

    async def pieces(self, generations: AsyncIterator[Generation]) -> AsyncIterator[tuple[int, FullPiece]]:
        """Each piece as it comes, with the index of its choice."""
        indices = itertools.count()
        async for generation in generations:
            self._begin(next(indices), generation)
            # Only as many are submitted as can run at once, so that later requests don't wait behind all of them.
            while len(self._running) >= self._runner.scheduler.max_active:
                yield await self._next_piece()
        while self._running:
            yield await self._next_piece()

    def close(self) -> None:
        for index in list(self._running):
            self._end(index)

    def _begin(self, index: int, generation: Generation) -> None:
        loop = asyncio.get_running_loop()

        def deliver(item: FullPiece | Failure) -> None:
            if not job.is_cancelled:
                loop.call_soon_threadsafe(self._arrived.put_nowait, (index, item))

        job = Job(generation, deliver)
        self._thread.submit(job)
        self._running[index] = job, self._recent.begin(self._runner.name, generation)

    async def _next_piece(self) -> tuple[int, FullPiece]:
        index, piece = await self._arrived.get()
        if isinstance(piece, Failure):
            raise api_error_for(piece.error, _STATUS_BY_CAUSE[piece.cause])
        _, tracked = self._running[index]
        if tracked.first_token_seconds is None:
            tracked.first_token_seconds = time.monotonic() - self._started
            self._metrics.first_token.labels(self._runner.name).observe(tracked.first_token_seconds)
        if piece.finish_reason:
            self._end(index)
        return index, piece

    def _end(self, index: int) -> None:
        job, tracked = self._running.pop(index)
        model = self._runner.name
        report = job.generation.report
        self._thread.cancel(job)
        self._recent.end(tracked)
        self._metrics.count(model, report)
        counts = (report.prompt_tokens, report.cached_tokens, report.sampled_tokens, time.monotonic() - self._started)
        ending = report.finish_reason or "unfinished"
        log.info("%s: %d prompt tokens, %d cached, %d answered in %.2f s: %s", model, *counts, ending)
        log.debug(timings(report))
