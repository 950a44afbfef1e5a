"""A client's side of the VRAM tier: which of a layer's experts the GPUs take, and whether to believe them.

A GPU's result counts only if the expert's word is unchanged afterwards, as in RAM. The first few experts of each kind
are computed on the CPU too, and one wrong bit ends the GPUs' part. So does any error: their experts just stay pending.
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
from colibri_kernels.cuda import abi
from colibri_kernels.ops.mixture import Mixture
from colibrid.common.errors import GpuError
from colibrid.common.sizes import MIB
from colibrid.gpu.driver import Gpu, find_gpus
from colibrid.gpu.slots import obstacle, slot_for
from colibrid.ipc import protocol

log = logging.getLogger(__name__)

CHECKED_EXPERTS = 3  # of each kind, on each card
STREAM_BUFFER_BYTES = 64 * MIB  # for experts that are carried over, or one of them if that is more


class Job(NamedTuple):
    """One layer of one batch."""

    first: int  # the number of its first expert in the model
    mixture: Mixture
    activations: Floats2D


class _Share(NamedTuple):
    """What one card is doing for a layer."""

    card: int
    task: Task
    experts: Ints
    words: Ints
    checked: list[int]  # stay pending for the CPU


def _agree(a: Floats2D, b: Floats2D) -> bool:
    """In every bit, but for those inside a NaN, which CPUs and GPUs fill differently."""
    return bool(((a.view(np.uint32) == b.view(np.uint32)) | (np.isnan(a) & np.isnan(b))).all())


class Vram:
    def __init__(
        self, cards: list[protocol.Card], placed: list[protocol.PlacedExpert], words: Ints, on_drop: Callable[[], None]
    ) -> None:
        self.computed = self.carried = self.retries = 0  # experts
        self.seconds = 0.0  # that the client has spent on the GPUs' work, or waited for it
        self._placed, self._words, self._on_drop = placed, words, on_drop
        self._workers: list[Worker] = []
        self._resources: list[tuple[Gpu, ExitStack]] = []
        self._passed: Counter[tuple[int, int]] = Counter()  # by card and kind
        self._carrier: tuple[Worker, int, int] | None = None  # with its landing's address and size
        self._starts = np.cumsum([0] + [card.nbytes for card in cards])
        self._shifts: list[int] = []  # from an offset in VRAM to an address, on each card
        if cards:
            self._describe()
            with self._guarded():
                self._open(cards)

    def __bool__(self) -> bool:
        return bool(self._workers)

    def _describe(self) -> None:
        """Experts of one kind have the same heading. Kind 0 is those that stay in RAM."""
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
            gpu, resources = gpus[card.uuid], ExitStack()
            self._resources.append((gpu, resources))
            with gpu:
                address = gpu.map(card.handle)
                resources.callback(gpu.unmap, address)
            self._shifts.append(address - start)
            self._workers.append(Worker(gpu, resources))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except (GpuError, KernelError) as error:
            log.warning("Warning: going on without the GPU, and with the same answers: %s", error)
            self.close()
            self._on_drop()
        self.seconds += time.perf_counter() - started

    def holds(self, numbers: slice) -> NDArray[np.bool_]:
        return np.logical_and(self._words[numbers], bool(self))

    def _task(self, job: Job, experts: Ints, addresses: Ints) -> Task:
        mixture = job.mixture
        assignments, counts = mixture.assignments_of(experts)
        headers = self._headers[self._kinds[job.first + experts]]
        headers[:, abi.SLOT] = addresses
        inputs = (headers.repeat(counts, axis=0), job.activations, mixture.sorted_tokens[assignments])
        return Task(abi.Shape(*mixture.dims), mixture.activation, *inputs, mixture.outputs, assignments)

    @contextmanager
    def computing(self, job: Job) -> Iterator[None]:
        """The experts in VRAM aren't pending inside this. Those whose results don't count are, again, after it."""
        shares: list[_Share] = []
        with self._guarded():
            shares = self._start(job)
        for share in shares:
            job.mixture.set_pending(share.experts, False)
            job.mixture.set_pending(share.checked, True)
        yield
        for share in shares:
            job.mixture.set_pending(share.experts, True)
            job.mixture.set_pending(share.checked, False)
        with self._guarded():
            for share in shares if self else []:
                self._finish(job, share)

    def _start(self, job: Job) -> list[_Share]:
        [chosen] = job.mixture.is_pending.nonzero()
        words, shares = self._words[job.first + chosen], []
        offsets = (words & PAGE_MASK) * PAGE_BYTES
        for card, worker in enumerate(self._workers):
            is_here = (words != 0) & (self._starts[card] <= offsets) & (offsets < self._starts[card + 1])
            if is_here.any():
                experts = chosen[is_here]
                task = self._task(job, experts, offsets[is_here] + self._shifts[card])
                worker.start(task)
                shares.append(_Share(card, task, experts, words[is_here], self._to_check(card, job, experts)))
        return shares

    def _to_check(self, card: int, job: Job, experts: Ints) -> list[int]:
        kinds = self._kinds[job.first + experts]
        lacking = {kind: CHECKED_EXPERTS - self._passed[card, kind] for kind in set(kinds.tolist())}
        return [
            each for kind, count in lacking.items() if count > 0 for each in experts[kinds == kind][:count].tolist()
        ]

    def _finish(self, job: Job, share: _Share) -> None:
        mixture, worker = job.mixture, self._workers[share.card]
        assignments = {expert: mixture.assignments_of(np.array([expert]))[0] for expert in share.checked}
        expected = {expert: mixture.outputs[rows] for expert, rows in assignments.items()}
        mixture.set_pending(share.checked, True)  # the CPU's results are about to be overwritten
        worker.finish(share.task)
        is_whole = self._words[job.first + share.experts] == share.words
        whole = share.experts[is_whole]
        for expert, rows in assignments.items():
            if expert not in whole:
                return  # so the others of its kind may have had no check
            if not _agree(mixture.outputs[rows], expected[expert]):
                raise GpuError(f"{worker.gpu.name} and the CPU disagree on expert {job.first + expert}")
            self._passed[share.card, self._kinds[job.first + expert]] += 1
        mixture.set_pending(whole, False)
        self.computed += len(whole)
        self.retries += len(is_whole) - len(whole)

    def can_carry(self, job: Job) -> bool:
        """Only kinds that have passed their check."""
        kinds = self._kinds[job.first : job.first + len(job.mixture.is_pending)] if self else None
        return kinds is not None and all(self._passed[0, kind] >= CHECKED_EXPERTS for kind in set(kinds.tolist()))

    def carry(self, job: Job, arena: int) -> bool:
        """Compute the experts that are claimed in RAM on the first card, in place of the CPU. False if that failed."""
        with self._guarded():
            claims = job.mixture.claimed
            tensors = [self._placed[job.first + expert].matrices for expert in claims[:, 0].tolist()]
            slot_bytes = max(slot_for(each).nbytes for each in tensors)
            worker, landing, nbytes = self._carrier = self._carrier or self._new_carrier()
            for first in range(0, len(claims), nbytes // slot_bytes):
                experts, words = claims[first : first + nbytes // slot_bytes].T
                sources, targets = (
                    arena + (words & PAGE_MASK) * PAGE_BYTES,
                    landing + slot_bytes * np.arange(len(words)),
                )
                with worker.gpu as gpu:
                    for source, target, each in zip(sources.tolist(), targets.tolist(), tensors[first:], strict=False):
                        for name, offset in slot_for(each).offsets.items():
                            gpu.upload(target + offset, source + each[name].offset, each[name].nbytes)
                task = self._task(job, experts, targets)
                worker.start(task)
                worker.finish(task)
            self.carried += len(claims)
        return bool(self)

    def _new_carrier(self) -> tuple[Worker, int, int]:
        """A worker of its own, since the card's is busy with the experts that lie there."""
        gpu, resources = self._resources[0]
        examples = np.unique(self._kinds, return_index=True)
        slots = [slot_for(self._placed[number].matrices) for kind, number in zip(*examples, strict=True) if kind]
        nbytes = max(STREAM_BUFFER_BYTES, *(slot.nbytes for slot in slots))
        with gpu:
            landing = gpu.allocate(nbytes)
            resources.callback(gpu.free, landing)
        return Worker(gpu, resources), landing, nbytes

    def close(self) -> None:
        for gpu, resources in self._resources:
            with suppress(GpuError), gpu, resources:
                gpu.wait()
            gpu.close()
        self._workers, self._resources, self._carrier = [], [], None
        self._words = np.zeros(len(self._words), np.int64)  # ours would keep the arena mapped
