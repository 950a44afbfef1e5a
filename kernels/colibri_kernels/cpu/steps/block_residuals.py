"""The steps of attention residuals."""

from colibri_kernels.common.layout import Floats1D, Floats2D
from colibri_kernels.cpu.program import Program

_LIBRARY = "block_residuals"


def attend(program: Program, blocks: Floats2D, count: int, query: Floats1D, scale: float, out: Floats2D) -> None:
    program.add("attend_to_blocks", len(out), blocks, count, query, scale, out, library=_LIBRARY)


def gate_message(program: Program, x: Floats2D, message: Floats2D, gates: Floats2D, out: Floats2D) -> None:
    program.add("gate_message", len(out), x, message, gates, out, library=_LIBRARY)
