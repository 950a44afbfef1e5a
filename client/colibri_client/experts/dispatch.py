"""The seam between routing and expert storage. Model code hands over its routing, and sees no tier, lease or prefetch.

When all of a layer's experts are in RAM, the recorded steps run through with no Python and no message. Otherwise the
program pauses, and `misses.py` finishes the layer.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.misses import LayerPass, Misses, Prediction
from colibri_client.runtime.weights import Weights, find_matrix
from colibri_kernels.common.layout import MATRIX_WORDS, Ints1D, Ints3D
from colibri_kernels.cpu.lowering import LoweredHint
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps import Matrix
from colibri_kernels.cpu.steps.mixture import ExpertInputs, Mixture
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.signals import Signals


class ExpertLayer(NamedTuple):
    numbers: slice  # its experts' numbers in the whole model
    matrices: Ints3D


class LayerSteps(NamedTuple):
    layer_pass: LayerPass
    on_cpu: Program  # computes the pending experts


class Experts:
    def __init__(self, attached: protocol.Attached, weights: Weights, connection: Connection, pool: Pool) -> None:
        self.placed = attached.experts
        self.uses_vram = False
        self.count = count = len(attached.experts)
        self._numbers: dict[int, list[int]] = {}  # by layer
        for number, expert in enumerate(self.placed):
            self._numbers.setdefault(expert.layer, []).append(number)
        self._layers: dict[int, ExpertLayer] = {}
        self._arena = weights.arena  # the one reference that keeps it mapped, once the model is built
        self.arena_address = weights.arena.ctypes.data
        self.misses = Misses(count, connection, Signals(self.arena_address, count), pool, self._residency)

    def __contains__(self, layer: int) -> bool:
        return layer in self._numbers

    def load_layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> bool:
        """Check a layer's experts against the config, and describe their matrices for the kernels."""
        numbers = self._numbers.get(layer, [])
        if len(numbers) != count:
            raise ColibriError(f"layer {layer} has {len(numbers)} experts, but config.json calls for {count}")
        shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
        shapes[protocol.GATE_UP] = (2 * hidden_dim, model_dim)
        names = protocol.matrix_names(self.placed[numbers[0]].matrices)
        described = np.zeros((count, len(names), MATRIX_WORDS), np.int64)
        for index, number in enumerate(numbers):
            matrices = self.placed[number].matrices
            if index and matrices == self.placed[number - 1].matrices:  # usual, and there may be 20,000
                described[index] = described[index - 1]
                continue
            try:
                described[index] = [Matrix.of(find_matrix(matrices, name, *shapes[name])).describe() for name in names]
            except ColibriError as error:
                raise ColibriError(f"in expert {index} of layer {layer}, {error}") from error
        self._layers[layer] = ExpertLayer(slice(numbers[0], numbers[-1] + 1), described)
        return protocol.GATE_UP in names

    def _versions(self, numbers: slice) -> Ints1D:
        """These experts' entries in the version table, which lies at the start of the arena."""
        return self._arena.view(np.int64)[numbers]

    def vram_versions(self, numbers: slice = slice(None)) -> Ints1D:
        """The same for VRAM's table, which follows it."""
        return self._versions(slice(self.count, 2 * self.count))[numbers]

    def numbers_of(self, layer: int) -> slice:
        return self._layers[layer].numbers

    def _residency(self, numbers: slice) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return self._versions(numbers) != 0, np.logical_and(self.vram_versions(numbers), self.uses_vram)

    @property
    def fraction_in_memory(self) -> float:
        """The fraction of the model's experts that are in RAM or VRAM. A dense model is all in memory."""
        if not self.placed:
            return 1.0
        is_in_ram, is_in_vram = self._residency(slice(0, len(self.placed)))
        return float((is_in_ram | is_in_vram).mean())

    def add_steps(
        self, program: Program, number: int, mixture: Mixture, inputs: ExpertInputs, hint: LoweredHint | None
    ) -> None:
        """Add the steps after which `mixture` holds the output of every routed expert of this layer."""
        steps = self.steps_of(number, mixture, inputs, hint)
        self.add_sorting(program, steps.layer_pass, inputs.tokens)
        self.add_computing(program, steps)

    def steps_of(self, number: int, mixture: Mixture, inputs: ExpertInputs, hint: LoweredHint | None) -> LayerSteps:
        layer = self._layers[number]
        prediction = hint and Prediction(hint.program, hint.predicted, self.numbers_of(hint.layer), hint.is_exact)
        layer_pass = LayerPass(layer.numbers, self._versions(layer.numbers), mixture, Program(), Program(), prediction)
        mixture.claim(layer_pass.claim, layer_pass.versions)
        mixture.compute(layer_pass.compute, self.arena_address, layer.matrices, inputs)
        mixture.verify(layer_pass.compute, layer_pass.versions)
        on_cpu = Program()
        on_cpu.extend(layer_pass.claim)
        on_cpu.pause_if(mixture.absent, partial(self.misses.on_miss, layer_pass))
        on_cpu.extend(layer_pass.compute)
        on_cpu.pause_if(mixture.pending, partial(self.misses.on_overwrite, layer_pass))
        return LayerSteps(layer_pass, on_cpu)

    def add_sorting(self, program: Program, layer_pass: LayerPass, tokens: Ints1D | None = None) -> None:
        counted = self.misses.routing_counts
        layer_pass.mixture.sort_by_expert(program, counted.counts[layer_pass.numbers], counted.needed, tokens)

    def add_computing(self, program: Program, steps: LayerSteps) -> None:
        prediction = steps.layer_pass.prediction
        flag = self.misses.is_streaming if prediction and prediction.is_exact else self.misses.is_predicting
        program.pause_if(flag, partial(self.misses.on_routed, steps.layer_pass))
        program.extend(steps.on_cpu)

    def close(self) -> None:
        """Drop the arena. It is unmapped as soon as no program uses it."""
        del self._arena
