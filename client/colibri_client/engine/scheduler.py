"""Continuous batching: all the generations of one model share its forward passes.

The arithmetic is the same for a token alone and in a batch, so batching changes only the speed of a generation.
The scheduler has no thread of its own. The HTTP server calls `step` in a loop, and other callers use `stream`.
On a cluster, the generations are divided among several passes, so that every stage has one to work on.
"""

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_client.engine.engine import Engine
from colibri_client.engine.generation import Generation, forward
from colibri_client.generation.report import FullPiece, Report
from colibri_client.runtime.batch import Chunk
from colibrid.common.errors import ColibriError, NodeLostError, StageFullError

log = logging.getLogger(__name__)

MAX_ACTIVE = 1024  # as many sequences as the daemon allows a client
SHARED_PREFILL_TOKENS = 128  # the most prompt tokens in a pass while other jobs are decoding
DECODE_SHARE = 0.5  # after such a pass, decoding has the engine to itself for this share of the pass's time
MASK_SECONDS = 0.01  # the next pass waits this long for a grammar's masks, and then goes on without that job
MAX_OVERTAKEN_SECONDS = 60  # later jobs may overtake one that waits for memory, but only for so long
MAX_LOSSES = 4  # of machines of a cluster, with no token in between

Cause = Literal["request", "engine", "daemon"]


class LoadedModel(Protocol):
    """What the scheduler needs of a `Runner`."""

    name: str
    engine: Engine

    @property
    def prefill_chunk(self) -> int: ...

    def stay_attached(self) -> None: ...

    def count_bytes_read(self, report: Report) -> None: ...


class Failure(NamedTuple):
    error: Exception
    cause: Cause
    is_shared: bool = False  # its whole pass failed, so this job may have done nothing wrong


@dataclass(eq=False)
class Job:
    generation: Generation
    deliver: Callable[[FullPiece | Failure], None]  # called by whichever thread runs the step
    max_tokens: int | None = None  # of its answer, for a scheduler that plans its memory
    is_wanted: bool = True  # false while its caller is busy with a piece, and may never ask for another
    is_cancelled: bool = False
    is_blocked: bool = False  # there is no room for its KV state until another job ends
    sampling: Future[list[FullPiece]] | None = None  # while a worker thread has it
    is_slow: bool = False  # its latest masks took longer than a pass waits
    arrived: float = field(default_factory=time.monotonic)


class _AbandonedError(Exception):
    """Most of the tokens in a pass belong to cancelled jobs."""


def split_token_budget(tokens: int, needs: list[int]) -> list[int]:
    """Split a pass's tokens evenly between prompts. What one doesn't need goes to the others."""
    counts = [0] * len(needs)
    smallest_first = sorted(range(len(needs)), key=needs.__getitem__)
    for served, index in enumerate(smallest_first):
        even_share = -(-tokens // (len(needs) - served))
        counts[index] = min(needs[index], even_share)
        tokens -= counts[index]
    return counts


class Scheduler:
    """Any thread may submit and cancel. Only one at a time may step."""

    def __init__(self, model: LoadedModel) -> None:
        self.max_active = MAX_ACTIVE
        self.waiting: list[Job] = []
        self.active: list[Job] = []
        self._model = model
        # Reentrant, since the garbage collector may close an abandoned stream at any point.
        self._queue_lock = threading.RLock()
        self._step_lock = threading.RLock()
        self._is_stepping = False
        self._decode_until = 0.0
        self._in_flight: deque[dict[Job, Chunk]] = deque()  # the passes that have been sent, the oldest first
        self._computing: Collection[Job] = ()  # those whose pass has been taken from there, and has not ended
        self._fitting_jobs = MAX_ACTIVE  # fewer after a stage was full, until a job ends
        self._losses = 0
        self._workers = ThreadPoolExecutor(MAX_ACTIVE, "colibri-grammar")

    def submit(self, job: Job) -> None:
        with self._queue_lock:
            self.waiting = [*self.waiting, job]

    def cancel(self, job: Job) -> None:
        """The next step frees its KV state. Cancelling a job that has ended does no harm."""
        job.is_cancelled = True
        self._dequeue(job)

    def close(self) -> None:
        self._workers.shutdown()

    def stream(self, generation: Generation) -> Generator[FullPiece, None, None]:
        """Run steps in the calling thread until each piece is there. Threads that stream at once are batched."""
        arrived: deque[FullPiece | Failure] = deque()
        job = Job(generation, arrived.append)
        try:
            self.submit(job)
            while True:
                job.is_wanted = True
                while not arrived:
                    with self._step_lock:
                        if not arrived:
                            self.step()
                job.is_wanted = False
                piece = arrived.popleft()
                if isinstance(piece, Failure):
                    raise piece.error
                yield piece
                if piece.finish_reason:
                    return
        finally:
            self.cancel(job)
            with self._step_lock:
                if not self._is_stepping:
                    self._end(job)

    def step(self) -> None:
        """Collect finished sampling, drop cancelled jobs, admit waiting ones, and run one forward pass."""
        try:
            self._is_stepping = True
            try:
                self._step()
            except NodeLostError as error:
                self._recover(error)
            except StageFullError as error:
                self._make_room_on_stages(error)
        except Exception as error:  # whatever it is, the next job is served
            self._fail(self._affected(), error, "engine", is_shared=True)
        except BaseException:  # Ctrl-C may have left any of them between a pass and its sampling
            self._fail(self._affected(), ColibriError("the forward pass was interrupted"), "engine", is_shared=True)
            raise
        finally:
            self._is_stepping = False
            self._computing = ()

    def _step(self) -> None:
        self._collect()
        self._admit()
        engine = self._model.engine
        if chunks := self._choose_chunks():
            self._in_flight.append(chunks)
            engine.send(list(chunks.values()))
        if self._in_flight and (not chunks or len(self._in_flight) >= engine.passes_in_flight):
            self._compute(self._in_flight.popleft())
        elif not chunks:
            # Only briefly, since a new job may come meanwhile.
            wait([job.sampling for job in self.active if job.sampling], MASK_SECONDS, FIRST_COMPLETED)

    def _recover(self, loss: NodeLostError) -> None:
        """The layers are placed anew. Each job then finds its state again or computes it, and has the same tokens."""
        self._requeue_all()
        self._model.engine.close()
        self._losses += 1
        try:
            if self._losses >= MAX_LOSSES:
                raise ColibriError(f"that has happened {MAX_LOSSES} times in a row")
            log.warning("Warning: %s. Placing its layers anew.", loss)
            self._model.stay_attached()
        except ColibriError as error:
            self._losses = 0
            self._fail(self.waiting, ColibriError(f"{loss}, and {error}"), "daemon")

    def _make_room_on_stages(self, error: StageFullError) -> None:
        """The stages are left at different tokens, so all jobs begin again, and one fewer than before."""
        if len(self.active) == 1:
            self._fail(self.active, error, "request")
            return
        fitting = len(self.active) - 1
        self._requeue_all()
        self._fitting_jobs = fitting

    def _requeue_all(self) -> None:
        for job in self.active:
            if job.sampling:
                self._deliver(job, job.sampling.result)
        for job in reversed(self.active):
            self._requeue(job)
        for job in self.waiting:
            job.is_blocked = False

    def _affected(self) -> list[Job]:
        """By a pass that fails. A job that is not wanted may still have been part of it."""
        return [job for job in self.active if job.is_wanted or not job.generation.is_ready or job in self._computing]

    def _running(self) -> list[Job]:
        return [job for job in self.active if job.is_wanted]

    def _dequeue(self, job: Job) -> None:
        with self._queue_lock:
            self.waiting = [each for each in self.waiting if each is not job]

    def _collect(self) -> None:
        for job in self.active:
            if job.sampling and job.sampling.done():
                self._deliver(job, job.sampling.result)
        for job in self.active:
            if job.is_cancelled and not job.sampling:
                self._end(job)
            elif job.is_wanted and job.generation.engine is not self._model.engine:
                self._fail([job], ColibriError("the daemon was restarted during this answer"), "daemon")

    def _admit(self) -> None:
        if not self._running():  # then nothing is about to free memory, so waiting for it would never end
            for job in self.waiting:
                job.is_blocked = False
        for job in self.waiting:
            if len(self.active) < self.max_active and not job.is_blocked and not job.is_cancelled:
                self._begin(job)
            if job.is_blocked and time.monotonic() - job.arrived > MAX_OVERTAKEN_SECONDS:
                break

    def _begin(self, job: Job) -> None:
        """Start a waiting job, unless it should wait for a shared prefix or for memory."""
        others = self._running()
        if len(others) >= self._fitting_jobs:
            job.is_blocked = True
            return
        if any(job.generation.shares_pending_prefix(other.generation) for other in others):
            return
        try:
            if not others:
                self._model.stay_attached()
            self._model.engine.require_room(len(job.generation.prompt))  # again: a new daemon may have less
        except Exception as error:
            self._fail([job], error, "request")
            return

        def check() -> None:
            if job.is_cancelled:
                raise _AbandonedError

        try:
            job.generation.begin(self._model.engine, check)
        except _AbandonedError:
            self._end(job)
            return
        except NodeLostError:
            job.generation.close()
            raise
        except Exception as error:
            if others and isinstance(error, ColibriError):
                job.generation.close()
                job.is_blocked = True
            else:
                self._fail([job], error, "request")
            return
        with self._queue_lock:
            self.active = [*self.active, job]
            self._dequeue(job)

    def _choose_chunks(self) -> dict[Job, Chunk]:
        """The tokens of the next pass: one or a draft for each decoding job, and then parts of prompts."""
        running = self._running()
        ready = [job for job in running if not job.sampling and job.generation.is_ready]
        chunks: dict[Job, Chunk] = {}
        out_of_memory: dict[Job, ColibriError] = {}

        def add_chunk(job: Job, prompt_tokens: int) -> None:
            try:
                chunks[job] = job.generation.next_chunk(prompt_tokens, is_alone=len(running) == 1)
            except ColibriError as error:  # its KV state can't grow unless another job ends
                out_of_memory[job] = error

        for job in ready:
            if not job.generation.prompt_left and len(chunks) < self._share(len(running)):
                add_chunk(job, 0)
        if not chunks or time.monotonic() >= self._decode_until:
            prefilling = [job for job in ready if job.generation.prompt_left]
            is_beside_decoding = bool(chunks) or not all(job.generation.is_ready for job in running)
            for job, count in self._prefill_counts(prefilling, is_beside_decoding).items():
                add_chunk(job, count)
        if out_of_memory and not chunks and len(ready) == len(running):
            # Nothing can go on. The latest job makes room for the others, or fails if it is the only one.
            latest, reason = out_of_memory.popitem()
            if out_of_memory:
                self._preempt(latest)
            else:
                self._fail([latest], reason, "request")
        return chunks

    def _share(self, jobs: int) -> int:
        """How many of them may decode in one pass."""
        return -(-jobs // self._model.engine.stages)

    def _prefill_counts(self, jobs: list[Job], is_beside_decoding: bool) -> dict[Job, int]:
        if not jobs:
            return {}
        budget = self._model.prefill_chunk
        if is_beside_decoding:
            budget = min(budget, SHARED_PREFILL_TOKENS)
        counts = split_token_budget(budget, [job.generation.prompt_unsent for job in jobs])
        return {job: count for job, count in zip(jobs, counts, strict=True) if count}

    def _preempt(self, job: Job) -> None:
        log.info("%s: an answer is paused until there is memory for its KV state", self._model.name)
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._withdraw(job)
        job.generation.preempt()
        with self._queue_lock:
            job.is_blocked = True
            if not job.is_cancelled:
                self.waiting = [job, *self.waiting]
            self.active = [each for each in self.active if each is not job]

    def _withdraw(self, job: Job) -> None:
        """From the passes in flight, whose results it will not take."""
        others = ({each: chunk for each, chunk in chunks.items() if each is not job} for chunks in self._in_flight)
        self._in_flight = deque(filter(None, others))

    def _compute(self, chunks: dict[Job, Chunk]) -> None:
        started = time.monotonic()
        tokens = sum(len(chunk.tokens) for chunk in chunks.values())
        prefilling = [job for job in chunks if job.generation.prompt_left]

        def check() -> None:
            if 2 * sum(len(chunk.tokens) for job, chunk in chunks.items() if job.is_cancelled) > tokens:
                raise _AbandonedError

        self._computing = chunks
        try:
            all_logits = forward(self._model.engine, {job.generation: chunk for job, chunk in chunks.items()}, check)
        except _AbandonedError:
            if any(chunk.sequence.ahead for chunk in chunks.values()):  # A cluster's stages go on for the other jobs.
                self._in_flight.appendleft(chunks)
            return
        self._computing = ()
        for (job, chunk), logits in zip(chunks.items(), all_logits, strict=True):
            if job.generation.has_grammar and chunk.outputs:
                job.sampling = self._workers.submit(self._sample_timed, job, chunk, logits)
            else:
                self._deliver(job, functools.partial(job.generation.process_logits, chunk, logits))
        if quick := [job.sampling for job in chunks if job.sampling and not job.is_slow]:
            wait(quick, MASK_SECONDS)
        if any(job.generation.prompt_left for job in prefilling):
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
                self._model.count_bytes_read(job.generation.report)
                self._end(job)
        except Exception as error:
            self._fail([job], error, "engine")
            return
        if pieces:
            self._losses = 0
        for piece in pieces:
            job.deliver(piece)

    def _end(self, job: Job) -> None:
        self._dequeue(job)
        self._withdraw(job)
        self.active = [each for each in self.active if each is not job]
        self._fitting_jobs = MAX_ACTIVE
        for waiting in self.waiting:
            waiting.is_blocked = False
        if job.sampling:  # its state is in use until then
            wait([job.sampling])
        job.generation.close()

    def _fail(self, jobs: list[Job], error: Exception, cause: Cause, is_shared: bool = False) -> None:
        failure = Failure(error, cause if self._model.engine.is_attached else "daemon", is_shared)
        for job in jobs:
            self._end(job)
            job.deliver(failure)
