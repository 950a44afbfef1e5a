"""A client's side of the VRAM tier: which of a layer's experts the GPUs compute, and checking their results.

A GPU's result counts only if the expert's version is unchanged afterwards, as in RAM. The first few experts of each
kind are computed on the CPU too, and one wrong bit turns the GPUs off. So does any error: their experts just stay
pending.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.gpu.worker import Ints, Task, Worker, header_of
from colibri_kernels import KernelError
from colibri_kernels.common.layout import PAGE_BYTES, PAGE_MASK, Floats2D
from colibri_kernels.cpu.steps.mixture import Mixture
from colibri_kernels.cuda import abi
from colibrid.common.errors import GpuError
from colibrid.common.sizes import MIB
from colibrid.gpu.driver import Gpu, find_gpus
from colibrid.gpu.slots import obstacle, slot_for
from colibrid.ipc import protocol

log = logging.getLogger(__name__)

CHECKED_EXPERTS = 3  # of each kind, on each card
STREAM_BUFFER_BYTES = 64 * MIB  # for experts that are streamed, or one of them if that is more


class Job(NamedTuple):
    """One layer of one batch."""

    first: int  # the number of its first expert in the model
    mixture: Mixture
    activations: Floats2D


class _CardWork(NamedTuple):
    """What one card is doing for a layer."""

    card: int
    task: Task
    experts: Ints
    versions: Ints
    checked: list[int]  # experts that stay pending, so that the CPU computes them too


def _agree(a: Floats2D, b: Floats2D) -> bool:
    """Compare bit for bit, except inside a NaN, which CPUs and GPUs fill differently."""
    return bool(((a.view(np.uint32) == b.view(np.uint32)) | (np.isnan(a) & np.isnan(b))).all())


class Vram:
    def __init__(
        self,
        cards: list[protocol.Card],
        placed: list[protocol.PlacedExpert],
        versions: Ints,
        on_drop: Callable[[], None],
    ) -> None:
        self.computed = self.streamed = self.retries = 0  # experts
        self.seconds = 0.0  # that the client has spent on the GPUs' work, or waited for it
        self._placed = placed
        self._versions = versions
        self._on_drop = on_drop
        self._workers: list[Worker] = []
        self._resources: list[tuple[Gpu, ExitStack]] = []
        self._passed: Counter[tuple[int, int]] = Counter()  # by card and kind
        self._streamer: tuple[Worker, int, int] | None = None  # with its buffer's address and size
        self._starts = np.cumsum([0] + [card.nbytes for card in cards])
        self._bases: list[int] = []  # from an offset in VRAM to an address, on each card
        if cards:
            self._describe()
            with self._falling_back():
                self._open(cards)

    def __bool__(self) -> bool:
        return bool(self._workers)

    def _describe(self) -> None:
        """Sort the experts into kinds, each of which has one header. Kind 0 is for those that must stay in RAM."""
        headers: dict[tuple[int, ...], int] = {(0,) * abi.HEADER_WORDS: 0}
        self._kinds = np.zeros(len(self._placed), np.int64)
        for number, expert in enumerate(self._placed):
            if number and expert.matrices == self._placed[number - 1].matrices:
                self._kinds[number] = self._kinds[number - 1]
            elif not obstacle(expert.matrices):
                self._kinds[number] = headers.setdefault(tuple(header_of(expert.matrices)), len(headers))
        self._headers = np.array(list(headers))

    def _open(self, cards: list[protocol.Card]) -> None:
        gpus = {gpu.uuid: gpu for gpu in find_gpus()}
        if any(card.uuid not in gpus for card in cards):
            raise GpuError("this process doesn't see all the GPUs that the daemon uses")
        for card, start in zip(cards, self._starts.tolist(), strict=False):
            gpu = gpus[card.uuid]
            resources = ExitStack()
            self._resources.append((gpu, resources))
            with gpu:
                address = gpu.map(card.handle)
                resources.callback(gpu.unmap, address)
            self._bases.append(address - start)
            self._workers.append(Worker(gpu, resources))

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """Time the GPU's work, and go on with the CPU alone if it fails."""
        started = time.perf_counter()
        try:
            yield
        except (GpuError, KernelError) as error:
            log.warning("Warning: going on without the GPU, and with the same answers: %s", error)
            self.close()
            self._on_drop()
        self.seconds += time.perf_counter() - started

    def has_experts(self, numbers: slice) -> NDArray[np.bool_]:
        return np.logical_and(self._versions[numbers], bool(self))

    def _task(self, job: Job, experts: Ints, addresses: Ints) -> Task:
        mixture = job.mixture
        assignments, counts = mixture.assignments_of(experts)
        headers = self._headers[self._kinds[job.first + experts]]
        headers[:, abi.SLOT] = addresses
        inputs = (headers.repeat(counts, axis=0), job.activations, mixture.sorted_tokens[assignments])
        return Task(abi.Shape(*mixture.dims), mixture.activation, *inputs, mixture.outputs, assignments)

    @contextmanager
    def computing(self, job: Job) -> Iterator[None]:
        """Compute the experts in VRAM while the caller computes the others.

        Inside this context they are not pending. After it, those whose results don't count are pending again.
        """
        launched: list[_CardWork] = []
        with self._falling_back():
            launched = self._start(job)
        for work in launched:
            job.mixture.set_pending(work.experts, False)
            job.mixture.set_pending(work.checked, True)
        yield
        for work in launched:
            job.mixture.set_pending(work.experts, True)
            job.mixture.set_pending(work.checked, False)
        with self._falling_back():
            if self:
                for work in launched:
                    self._finish(job, work)

    def _start(self, job: Job) -> list[_CardWork]:
        [chosen] = job.mixture.is_pending.nonzero()
        versions = self._versions[job.first + chosen]
        launched: list[_CardWork] = []
        offsets = (versions & PAGE_MASK) * PAGE_BYTES
        for card, worker in enumerate(self._workers):
            is_here = (versions != 0) & (self._starts[card] <= offsets) & (offsets < self._starts[card + 1])
            if is_here.any():
                experts = chosen[is_here]
                task = self._task(job, experts, offsets[is_here] + self._bases[card])
                worker.start(task)
                launched.append(_CardWork(card, task, experts, versions[is_here], self._to_check(card, job, experts)))
        return launched

    def _to_check(self, card: int, job: Job, experts: Ints) -> list[int]:
        kinds = self._kinds[job.first + experts]
        checked: list[int] = []
        for kind in set(kinds.tolist()):
            lacking = CHECKED_EXPERTS - self._passed[card, kind]
            if lacking > 0:
                checked += experts[kinds == kind][:lacking].tolist()
        return checked

    def _finish(self, job: Job, work: _CardWork) -> None:
        mixture = job.mixture
        worker = self._workers[work.card]
        assignments = {expert: mixture.assignments_of(np.array([expert]))[0] for expert in work.checked}
        expected = {expert: mixture.outputs[rows] for expert, rows in assignments.items()}
        mixture.set_pending(work.checked, True)  # the CPU's results are about to be overwritten
        worker.finish(work.task)
        is_intact = self._versions[job.first + work.experts] == work.versions
        intact = work.experts[is_intact]
        for expert, rows in assignments.items():
            if expert not in intact:
                return  # so the others of its kind may have had no check
            if not _agree(mixture.outputs[rows], expected[expert]):
                raise GpuError(f"{worker.gpu.name} and the CPU disagree on expert {job.first + expert}")
            self._passed[work.card, self._kinds[job.first + expert]] += 1
        mixture.set_pending(intact, False)
        self.computed += len(intact)
        self.retries += len(is_intact) - len(intact)

    def can_stream(self, job: Job) -> bool:
        """Only kinds of expert that have passed their check against the CPU may be streamed."""
        if not self:
            return False
        kinds = self._kinds[job.first : job.first + len(job.mixture.is_pending)]
        return all(self._passed[0, kind] >= CHECKED_EXPERTS for kind in set(kinds.tolist()))

    def stream(self, job: Job, arena: int) -> bool:
        """Copy the claimed experts from RAM to the first card, and compute them there. Return False if that failed."""
        with self._falling_back():
            claims = job.mixture.claimed
            tensors = [self._placed[job.first + expert].matrices for expert in claims[:, 0].tolist()]
            slot_bytes = max(slot_for(each).nbytes for each in tensors)
            if self._streamer is None:
                self._streamer = self._new_streamer()
            worker, buffer, nbytes = self._streamer
            for first in range(0, len(claims), nbytes // slot_bytes):
                experts, versions = claims[first : first + nbytes // slot_bytes].T
                sources = arena + (versions & PAGE_MASK) * PAGE_BYTES
                targets = buffer + slot_bytes * np.arange(len(versions))
                with worker.gpu as gpu:
                    for source, target, each in zip(sources.tolist(), targets.tolist(), tensors[first:], strict=False):
                        for name, offset in slot_for(each).offsets.items():
                            gpu.upload(target + offset, source + each[name].offset, each[name].nbytes)
                task = self._task(job, experts, targets)
                worker.start(task)
                worker.finish(task)
            self.streamed += len(claims)
        return bool(self)

    def _new_streamer(self) -> tuple[Worker, int, int]:
        """Streaming needs a worker of its own, since the card's is busy with the experts in VRAM."""
        gpu, resources = self._resources[0]
        examples = np.unique(self._kinds, return_index=True)
        slots = [slot_for(self._placed[number].matrices) for kind, number in zip(*examples, strict=True) if kind]
        nbytes = max(STREAM_BUFFER_BYTES, *(slot.nbytes for slot in slots))
        with gpu:
            buffer = gpu.allocate(nbytes)
            resources.callback(gpu.free, buffer)
        return Worker(gpu, resources), buffer, nbytes

    def close(self) -> None:
        for gpu, resources in self._resources:
            with suppress(GpuError), gpu, resources:
                gpu.wait()
            gpu.close()
        self._workers = []
        self._resources = []
        self._streamer = None
        self._versions = np.zeros(len(self._versions), np.int64)  # the real table would keep the arena mapped
