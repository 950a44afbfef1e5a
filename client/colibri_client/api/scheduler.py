"""Continuous batching: a thread for each model, whose forward passes are shared by all of its running requests.

The arithmetic is the same for a token alone and in a batch, so batching changes only the speed of a request.
"""

import ctypes
import functools
import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from colibri_client.api.errors import ApiError, api_error_for, stopping
from colibri_client.engine.generation import Generation, forward
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import FullPiece
from colibri_client.runtime.batch import Chunk
from colibrid.common.errors import ColibriError

log = logging.getLogger(__name__)

SHARED_PREFILL_TOKENS = 128  # the most prompt tokens in a pass while other jobs are decoding
DECODE_SHARE = 0.5  # after such a pass, decoding has the engine to itself for this share of the pass's time
MASK_SECONDS = 0.01  # the next pass waits this long for a grammar's masks, and then goes on without that answer
IDLE_TRIM_SECONDS = 2  # after so long without work, scratch memory is given back
MAX_OVERTAKEN_SECONDS = 60  # later jobs may overtake one that waits for memory, but only for so long


@dataclass(eq=False)
class Job:
    generation: Generation
    deliver: Callable[[FullPiece | ApiError], None]  # called in the scheduler's thread
    is_cancelled: bool = False
    is_blocked: bool = False  # there is no room for its KV state until another answer ends
    sampling: Future[list[FullPiece]] | None = None  # while a worker thread has the answer
    is_slow: bool = False  # its latest masks took longer than a pass waits
    arrived: float = field(default_factory=time.monotonic)


class _AbandonedError(Exception):
    """Most of the tokens in a pass belong to cancelled jobs."""


def split_token_budget(tokens: int, needs: list[int]) -> list[int]:
    """Split a pass's tokens evenly between prompts. What one doesn't need goes to the others."""
    shares = [0] * len(needs)
    for served, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], -(-tokens // (len(needs) - served)))
        tokens -= shares[index]
    return shares


def _return_memory() -> None:
    """Passes of every size leave glibc's heaps full of holes, which it would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Scheduler:
    def __init__(self, load: Callable[[], Runner], parallel: int) -> None:
        self.loaded: Future[Runner] = Future()
        self.waiting: list[Job] = []
        self.active: list[Job] = []
        self._parallel = parallel
        self._changed = threading.Condition()
        self._is_closing = False
        self._decode_until = 0.0
        self._workers = ThreadPoolExecutor(parallel, "colibri-grammar")
        self._thread = threading.Thread(target=self._work, args=(load,), name="colibri-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closing:
                raise stopping()
            self.waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Cancelling a job that has ended does no harm."""
        job.is_cancelled = True
        self._dequeue(job)

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            for job in self.waiting + self.active:
                job.deliver(stopping())
                self.cancel(job)
            self._changed.notify()

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _dequeue(self, job: Job) -> None:
        with self._changed:
            self.waiting = [each for each in self.waiting if each is not job]

    def _work(self, load: Callable[[], Runner]) -> None:
        try:
            self._runner = load()
        except Exception as error:
            self.loaded.set_exception(api_error_for(error, 503))
            return
        self.loaded.set_result(self._runner)
        with closing(self._runner), self._workers:
            while self._wait():
                try:
                    self._step()
                except Exception as error:  # whatever it is, the next request is served
                    self._fail(list(self.active), error, 500)

    def _has_work(self) -> bool:
        return bool(self.waiting or self.active or self._is_closing)

    def _wait(self) -> bool:
        """Wait for work. Returns false once the scheduler is closed and has none left."""
        with self._changed:
            is_idle = not self._changed.wait_for(self._has_work, IDLE_TRIM_SECONDS)
        if is_idle:  # without the lock, which the event loop takes to submit
            self._runner.engine.forget_batches()
            _return_memory()
        with self._changed:
            self._changed.wait_for(self._has_work)
            return bool(self.active) or not self._is_closing

    def _step(self) -> None:
        """Collect finished sampling, drop cancelled jobs, admit waiting ones, and run one forward pass."""
        for job in list(self.active):
            if job.sampling and job.sampling.done():
                self._deliver(job, job.sampling.result)
        for job in [job for job in self.active if job.is_cancelled and not job.sampling]:
            self._end(job)
        for job in list(self.waiting):
            if len(self.active) < self._parallel and not job.is_blocked and not job.is_cancelled:
                self._begin(job)
            if job.is_blocked and time.monotonic() - job.arrived > MAX_OVERTAKEN_SECONDS:
                break
        if chunks := self._chunks():
            self._compute(chunks)
        elif sampling := [job.sampling for job in self.active if job.sampling]:
            wait(sampling, MASK_SECONDS, FIRST_COMPLETED)  # briefly, since a new request may come meanwhile

    def _begin(self, job: Job) -> None:
        """Admit a waiting job, unless it should wait for a shared prefix or for memory."""
        if any(job.generation.shares_pending_prefix(other.generation) for other in self.active):
            return
        try:
            if not self.active:
                self._runner.stay_attached()
            self._runner.engine.require_room(len(job.generation.prompt))  # again: a new daemon may have less
        except Exception as error:
            self._fail([job], error, 400)
            return
        try:
            job.generation.begin(self._runner.engine)
        except Exception as error:
            if self.active and isinstance(error, ColibriError):
                job.generation.close()
                job.is_blocked = True
            else:
                self._fail([job], error, 400)
            return
        with self._changed:
            self.active.append(job)
            self._dequeue(job)

    def _chunks(self) -> dict[Job, Chunk]:
        """Choose the tokens of the next pass: one or a draft for each decoding job, and then parts of prompts."""
        ready = [job for job in self.active if not job.sampling]
        chunks: dict[Job, Chunk] = {}
        out_of_memory: dict[Job, ColibriError] = {}
        for job in ready:
            if not job.generation.prompt_left:
                try:
                    chunks[job] = job.generation.next_chunk(0, is_alone=len(self.active) == 1)
                except ColibriError as error:  # its KV state can't grow unless another job ends
                    out_of_memory[job] = error
        if not chunks or time.monotonic() >= self._decode_until:
            prefilling = [job for job in ready if job.generation.prompt_left]
            chunks |= self._prefill_chunks(prefilling, is_beside_decoding=bool(chunks))
        if out_of_memory and not chunks and len(ready) == len(self.active):
            # Nothing can go on. The latest job makes room for the others, or fails if it is the only one.
            latest, reason = out_of_memory.popitem()
            if out_of_memory:
                self._preempt(latest)
            else:
                self._fail([latest], reason, 400)
        return chunks

    def _prefill_chunks(self, jobs: list[Job], is_beside_decoding: bool) -> dict[Job, Chunk]:
        if not jobs:
            return {}
        budget = self._runner.prefill_chunk
        if is_beside_decoding:
            budget = min(budget, SHARED_PREFILL_TOKENS)
        counts = split_token_budget(budget, [job.generation.prompt_left for job in jobs])
        return {job: job.generation.next_chunk(count) for job, count in zip(jobs, counts, strict=True) if count}

    def _preempt(self, job: Job) -> None:
        job.generation.preempt()
        log.info("%s: an answer is paused until there is memory for its KV state", self._runner.name)
        with self._changed:
            job.is_blocked = True
            if not job.is_cancelled:
                self.waiting = [job, *self.waiting]
            self.active = [each for each in self.active if each is not job]

    def _compute(self, chunks: dict[Job, Chunk]) -> None:
        started = time.monotonic()
        tokens = sum(len(chunk.tokens) for chunk in chunks.values())
        prompts = [job for job in chunks if job.generation.prompt_left]

        def check() -> None:
            if 2 * sum(len(chunk.tokens) for job, chunk in chunks.items() if job.is_cancelled) > tokens:
                raise _AbandonedError

        try:
            all_logits = forward(self._runner.engine, {job.generation: chunk for job, chunk in chunks.items()}, check)
        except _AbandonedError:
            return
        for (job, chunk), logits in zip(chunks.items(), all_logits, strict=True):
            if job.generation.has_grammar:
                job.sampling = self._workers.submit(self._sample_timed, job, chunk, logits)
            else:
                self._deliver(job, functools.partial(job.generation.process_logits, chunk, logits))
        wait([job.sampling for job in chunks if job.sampling and not job.is_slow], MASK_SECONDS)
        if any(job.generation.prompt_left for job in prompts):
            self._decode_until = time.monotonic() + DECODE_SHARE * (time.monotonic() - started)

    @staticmethod
    def _sample_timed(job: Job, chunk: Chunk, logits: NDArray[np.float32]) -> list[FullPiece]:
        started = time.thread_time()
        pieces = job.generation.process_logits(chunk, logits)
        job.is_slow = time.thread_time() - started > MASK_SECONDS
        return pieces

    def _deliver(self, job: Job, sample: Callable[[], list[FullPiece]]) -> None:
        job.sampling = None
        try:
            pieces = sample()
            if job.generation.report.finish_reason:
                self._runner.count_bytes_read(job.generation.report)
                self._end(job)
        except Exception as error:
            self._fail([job], error, 500)
            return
        for piece in pieces:
            job.deliver(piece)

    def _end(self, job: Job) -> None:
        self._dequeue(job)
        self.active = [each for each in self.active if each is not job]
        for waiting in self.waiting:
            waiting.is_blocked = False
        if job.sampling:  # its state is in use until then
            wait([job.sampling])
        job.generation.close()

    def _fail(self, jobs: list[Job], error: Exception, status: int) -> None:
        api_error = api_error_for(error, status if self._runner.engine.is_attached else 503)
        for job in jobs:
            self._end(job)
            job.deliver(api_error)
