"""The seam between routing and expert storage. Model code hands over its routing, and sees no tier, lease or prefetch.

When all of a layer's experts are in RAM, the recorded steps run through with no Python and no message. Otherwise the
program pauses, and `misses.py` finishes the layer. With a GPU it pauses at every layer, and both work at once.
"""

import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.gpu.autotune import LONG_PROMPT_TOKENS, Autotuner
from colibri_client.experts.gpu.vram import Job, Vram
from colibri_client.experts.misses import LayerPass, Misses, Prediction
from colibri_client.runtime.weights import Weights, find_matrix
from colibri_kernels.common.layout import MATRIX_WORDS, Floats2D, Ints1D, Ints3D
from colibri_kernels.cpu.lowering import LoweredHint
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps import Matrix
from colibri_kernels.cpu.steps.mixture import Mixture
from colibri_kernels.ops import Weight
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


class ExpertLayer(NamedTuple):
    numbers: slice  # its experts' numbers in the whole model
    matrices: Ints3D


def _in_slot(weight: Weight) -> list[int]:
    """The kernels' descriptor of an expert's matrix, with addresses that count from the start of its slot."""
    return Matrix(weight.encoding, weight.offset, weight.rows, weight.columns, weight.scales_offset or 0).describe()


class Experts:
    def __init__(self, attached: protocol.Attached, weights: Weights, connection: Connection, pool: Pool) -> None:
        self._placed = attached.experts
        self._pool = pool
        self.count = count = len(attached.experts)
        self._numbers: dict[int, list[int]] = {}  # by layer
        for number, expert in enumerate(self._placed):
            self._numbers.setdefault(expert.layer, []).append(number)
        self._layers: dict[int, ExpertLayer] = {}
        self._arena = weights.arena  # the one reference that keeps it mapped, once the model is built
        in_vram = self._versions(slice(count, 2 * count))
        self.vram = Vram(attached.cards, self._placed, in_vram, lambda: connection.tell(protocol.LeaveVram()))
        self.misses = Misses(count, connection, pool, self._residency)
        self._autotuners: defaultdict[int, Autotuner] = defaultdict(Autotuner)  # by the bit length of a batch's size

    def __contains__(self, layer: int) -> bool:
        return layer in self._numbers

    def load_layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> None:
        """Check a layer's experts against the config, and describe their matrices for the kernels."""
        numbers = self._numbers.get(layer, [])
        if len(numbers) != count:
            raise ColibriError(f"layer {layer} has {len(numbers)} experts, but config.json calls for {count}")
        shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
        described = np.zeros((count, len(shapes), MATRIX_WORDS), np.int64)
        for index, number in enumerate(numbers):
            matrices = self._placed[number].matrices
            if index and matrices == self._placed[number - 1].matrices:  # usual, and there may be 20,000
                described[index] = described[index - 1]
                continue
            try:
                described[index] = [_in_slot(find_matrix(matrices, name, *shape)) for name, shape in shapes.items()]
            except ColibriError as error:
                raise ColibriError(f"in expert {index} of layer {layer}, {error}") from error
        self._layers[layer] = ExpertLayer(slice(numbers[0], numbers[-1] + 1), described)

    def _versions(self, numbers: slice) -> Ints1D:
        """These experts' entries in the version table, which lies at the start of the arena."""
        return self._arena.view(np.int64)[numbers]

    def _residency(self, numbers: slice) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return self._versions(numbers) != 0, self.vram.has_experts(numbers)

    @property
    def fraction_in_memory(self) -> float:
        """The fraction of the model's experts that are in RAM or VRAM. A dense model is all in memory."""
        if not self._placed:
            return 1.0
        is_in_ram, is_in_vram = self._residency(slice(0, len(self._placed)))
        return float((is_in_ram | is_in_vram).mean())

    def add_steps(
        self, program: Program, number: int, mixture: Mixture, activations: Floats2D, hint: LoweredHint | None
    ) -> None:
        """Add the steps after which `mixture` holds the output of every routed expert of this layer."""
        layer = self._layers[number]
        prediction = Prediction(hint.program, hint.predicted, self._layers[hint.layer].numbers) if hint else None
        misses = self.misses
        on_cpu = Program()
        verify = Program()
        layer_pass = LayerPass(layer.numbers, self._versions(layer.numbers), mixture, Program(), Program(), prediction)
        mixture.claim(layer_pass.claim, layer_pass.versions)
        mixture.compute(layer_pass.compute, self._arena.ctypes.data, layer.matrices, activations)
        mixture.verify(verify, layer_pass.versions)
        layer_pass.compute.extend(verify)
        on_cpu.extend(layer_pass.claim)
        on_cpu.pause_if(mixture.absent, partial(misses.on_miss, layer_pass))
        on_cpu.extend(layer_pass.compute)
        on_cpu.pause_if(mixture.pending, partial(misses.on_overwrite, layer_pass))

        mixture.sort_by_expert(program, misses.routing_counts.counts[layer.numbers])
        if self.vram:
            job = Job(layer.numbers.start, mixture, activations)
            program.pause_if(mixture.pending, partial(self._run_with_gpu, job, layer_pass, on_cpu, verify))
        else:
            program.pause_if(misses.is_predicting, partial(misses.on_routed, layer_pass))
            program.extend(on_cpu)

    def _run_with_gpu(self, job: Job, layer_pass: LayerPass, on_cpu: Program, verify: Program) -> None:
        with self.vram.computing(job):
            if len(job.activations) >= LONG_PROMPT_TOKENS and layer_pass.pending and self.vram.can_stream(job):
                self._autotune(job, layer_pass, verify)
            elif self.misses.is_predicting[0]:
                self.misses.on_routed(layer_pass)
            if job.mixture.pending[0]:
                self._pool.run(on_cpu)
        if job.mixture.pending[0]:  # the GPU failed to compute these
            self._pool.run(on_cpu)

    def _autotune(self, job: Job, layer_pass: LayerPass, verify: Program) -> None:
        """Compute a long prompt's pending experts on the GPU or the CPU, and time that without the waits for disk."""
        autotuner = self._autotuners[len(job.activations).bit_length()]
        assignments, _ = job.mixture.assignments_of(job.mixture.is_pending.nonzero()[0])
        is_streamed = autotuner.should_stream()
        seconds = 0.0

        def compute() -> None:
            nonlocal seconds
            started = time.perf_counter()
            is_done = is_streamed and self.vram and self.vram.stream(job, self._arena.ctypes.data)
            self._pool.run(verify if is_done else layer_pass.compute)
            seconds += time.perf_counter() - started

        self.misses.on_routed(layer_pass, compute)
        autotuner.note(is_streamed, seconds, len(assignments))

    def close(self) -> None:
        """Drop the arena. It is unmapped as soon as no program uses it."""
        self.vram.close()
        del self._arena
