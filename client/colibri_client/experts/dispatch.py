"""The seam between routing and expert storage: union, place, overlap and learn. Model code sees none of it.

When all of a layer's experts are in RAM, the recorded steps run through with no Python and no message. Otherwise the
program pauses, and `misses.py` finishes the layer. With a GPU it pauses at every layer, and both work at once.
"""

import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.gpu.race import LONG_PROMPT_TOKENS, Race
from colibri_client.experts.gpu.vram import Job, Vram
from colibri_client.experts.misses import LookAhead, Misses, Round
from colibri_client.runtime.weights import Weights, find_matrix
from colibri_kernels.common.layout import MATRIX_WORDS, Floats2D, Ints1D, Ints3D
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops.mixture import Mixture
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


class ExpertLayer(NamedTuple):
    numbers: slice  # of its experts in the model
    matrices: Ints3D


class Experts:
    def __init__(self, attached: protocol.Attached, weights: Weights, connection: Connection, pool: Pool) -> None:
        self._placed, self._pool, count = attached.experts, pool, len(attached.experts)
        self._numbers: dict[int, list[int]] = {}  # by layer
        for number, expert in enumerate(self._placed):
            self._numbers.setdefault(expert.layer, []).append(number)
        self._arena = weights.arena  # the one reference that keeps it mapped, once the model is built
        in_vram = self._words(slice(count, 2 * count))
        self.vram = Vram(attached.cards, self._placed, in_vram, lambda: connection.tell(protocol.LeaveVram()))
        self.misses = Misses(count, connection, pool, self._whereabouts)
        self._races: defaultdict[int, Race] = defaultdict(Race)  # by the bits in a batch's size

    def __contains__(self, layer: int) -> bool:
        return layer in self._numbers

    def layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> ExpertLayer:
        numbers = self._numbers.get(layer, [])
        if len(numbers) != count:
            raise ColibriError(f"layer {layer} has {len(numbers)} experts, but config.json calls for {count}")
        shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
        described = np.zeros((count, len(shapes), MATRIX_WORDS), np.int64)
        for index, number in enumerate(numbers):
            matrices = self._placed[number].matrices
            if index and matrices == self._placed[number - 1].matrices:  # as most are, and there may be 20,000
                described[index] = described[index - 1]
                continue
            try:
                described[index] = [find_matrix(matrices, name, *shape).describe() for name, shape in shapes.items()]
            except ColibriError as error:
                raise ColibriError(f"in expert {index} of layer {layer}, {error}") from error
        return ExpertLayer(slice(numbers[0], numbers[-1] + 1), described)

    def _words(self, numbers: slice) -> Ints1D:
        return self._arena.view(np.int64)[numbers]

    def _whereabouts(self, numbers: slice) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return self._words(numbers) != 0, self.vram.holds(numbers)

    @property
    def share_in_memory(self) -> float:
        return float(np.logical_or(*self._whereabouts(slice(0, len(self._placed)))).mean())

    def record(
        self, program: Program, layer: ExpertLayer, mixture: Mixture, activations: Floats2D, ahead: LookAhead | None
    ) -> None:
        """After these steps, `mixture` holds the output of every expert that it chose."""
        misses, on_cpu, verify = self.misses, Program(), Program()
        once = Round(layer.numbers, self._words(layer.numbers), mixture, Program(), Program(), ahead)
        mixture.claim(once.claim, once.words)
        mixture.compute(once.compute, self._arena.ctypes.data, layer.matrices, activations)
        mixture.verify(verify, once.words)
        once.compute.extend(verify)
        on_cpu.extend(once.claim)
        on_cpu.pause_if(mixture.absent, partial(misses.on_miss, once))
        on_cpu.extend(once.compute)
        on_cpu.pause_if(mixture.pending, partial(misses.on_overwrite, once))

        mixture.sort_by_expert(program, misses.tally.counts[layer.numbers])
        if self.vram:
            job = Job(layer.numbers.start, mixture, activations)
            program.pause_if(mixture.pending, partial(self._beside_gpu, job, once, on_cpu, verify))
        else:
            program.pause_if(misses.is_looking, partial(misses.on_choice, once))
            program.extend(on_cpu)

    def _beside_gpu(self, job: Job, once: Round, on_cpu: Program, verify: Program) -> None:
        with self.vram.computing(job):
            if len(job.activations) >= LONG_PROMPT_TOKENS and once.pending and self.vram.can_carry(job):
                self._race(job, once, verify)
            elif self.misses.is_looking[0]:
                self.misses.on_choice(once)
            if job.mixture.pending[0]:
                self._pool.run(on_cpu)
        if job.mixture.pending[0]:  # what the GPU failed to deliver
            self._pool.run(on_cpu)

    def _race(self, job: Job, once: Round, verify: Program) -> None:
        """Finish the pending experts of a long prompt, on the GPU or the CPU, and time that apart from the drives."""
        race = self._races[len(job.activations).bit_length()]
        assignments, _ = job.mixture.assignments_of(job.mixture.is_pending.nonzero()[0])
        is_carried, seconds = race.should_carry(), 0.0

        def compute() -> None:
            nonlocal seconds
            started = time.perf_counter()
            is_done = is_carried and self.vram and self.vram.carry(job, self._arena.ctypes.data)
            self._pool.run(verify if is_done else once.compute)
            seconds += time.perf_counter() - started

        self.misses.on_choice(once, compute)
        race.note(is_carried, seconds, len(assignments))

    def close(self) -> None:
        """Unmaps the arena, as soon as no program uses it."""
        self.vram.close()
        del self._arena
