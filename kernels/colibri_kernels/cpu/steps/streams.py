"""The steps of hyper-connections."""

from colibri_kernels.common.layout import Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.program import Program

_LIBRARY = "streams"


def norm(
    program: Program, x: Floats2D, row_indices: Ints1D, streams: int, weight: Floats1D, eps: float, out: Floats2D
) -> None:
    """Normalise the rows of `x` that `row_indices` lists. `out` gets rows of activations."""
    program.add("norm_streams", len(row_indices), x, row_indices, streams, weight, eps, out, library=_LIBRARY)


def silu(program: Program, x: Floats2D, columns: int, divisor: float, out: Floats2D) -> None:
    program.add("silu_rows", len(x), x, columns, divisor, out, library=_LIBRARY)


def mix(program: Program, x: Floats2D, gates: Floats2D, streams: int, dim: int, out: Floats2D) -> None:
    program.add("mix_streams", len(x), x, gates, streams, dim, out, library=_LIBRARY)


def add(program: Program, x: Floats2D, gates: Floats2D, first: int, streams: int, dim: int, total: Floats2D) -> None:
    program.add("add_to_streams", len(x), x, gates, first, streams, dim, total, library=_LIBRARY)


def gate_by_score(
    program: Program, queries: Floats2D, keys: Floats2D, values: Floats2D, streams: int, dim: int, out: Floats2D
) -> None:
    program.add("gate_by_score", len(out), queries, keys, values, streams, dim, out, library=_LIBRARY)


def gate(
    program: Program, x: Floats2D, streams: int, scales: Floats1D, biases: Floats1D, iterations: int, eps: float
) -> None:
    program.add("gate_streams", len(x), x, streams, scales, biases, iterations, eps, library=_LIBRARY)


def weighted_sum(program: Program, x: Floats2D, gates: Floats2D, streams: int, dim: int, out: Floats2D) -> None:
    program.add("sum_streams", len(x), x, gates, streams, dim, out, library=_LIBRARY)


def remix(program: Program, x: Floats2D, gates: Floats2D, streams: int, dim: int, total: Floats2D) -> None:
    program.add("remix_streams", len(x), x, gates, streams, dim, total, library=_LIBRARY)
