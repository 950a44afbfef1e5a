"""The CPU's steps in a pass that runs on a GPU."""

from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import WORK_WORDS, Bytes1D, Ints1D, Ints2D, zeros
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.mixture import Mixture

_LIBRARY = "gpu"


class DriverCall(NamedTuple):
    """A call of the CUDA driver, by addresses. `push` and `pop` make `context` current around it."""

    push: int
    pop: int
    context: int
    function: int
    first: int
    second: int = 0


def call_driver(program: Program, call: DriverCall, status: Ints1D) -> None:
    """`status[0]` gets what the driver returns."""
    program.add("call_driver", 1, *call, status, library=_LIBRARY)


def scatter_kv(
    program: Program, runs: Ints2D, element_bytes: int, packed: Bytes1D, block_tables: Ints1D, positions: Ints1D
) -> None:
    """The caller keeps `packed` alive."""
    source = (packed.ctypes.data, len(packed) // len(positions))
    program.add("scatter_kv", len(runs), runs, element_bytes, *source, block_tables, positions, library=_LIBRARY)


class GpuWork:
    """The lists that tell a GPU which of a layer's assignments to compute, and then where to find every output."""

    def __init__(self, mixture: Mixture, items: int, tile_tokens: int) -> None:
        self.items = zeros((items, WORK_WORDS), np.int64)
        self.sources = zeros(mixture.assignments.shape, np.int64)
        self.claims = zeros(len(mixture.is_pending), np.int64)  # each expert's version, if the GPU computes it
        self._mixture = mixture
        self._tile_tokens = tile_tokens

    def claim(self, program: Program, versions: Ints1D, vram: int, kinds: Ints1D) -> None:
        """`versions` are of this layer's experts, and their pages count from the address `vram` on the card."""
        mixture = self._mixture
        listing = (kinds, mixture.expert_offsets, self._tile_tokens, self.claims, self.items)
        program.add("claim_for_gpu", 1, versions, vram, *listing, mixture.is_pending, mixture.counts, library=_LIBRARY)

    def verify(self, program: Program, versions: Ints1D) -> None:
        mixture = self._mixture
        program.add("verify_for_gpu", 1, versions, self.claims, mixture.is_pending, mixture.counts, library=_LIBRARY)

    def list_sources(self, program: Program, gpu_outputs: int, cpu_outputs: int) -> None:
        """Both addresses are as the GPU sees them."""
        mixture = self._mixture
        routing = (self.claims, mixture.routing.experts, mixture.assignments)
        outputs = (gpu_outputs, cpu_outputs, mixture.outputs.strides[0])
        program.add("list_sources", 1, *routing, *outputs, self.sources, library=_LIBRARY)
