"""The kernels of manifold-constrained hyper-connections (mHC). A work item is a token."""

from colibri_kernels.common.constants import NO_SCORE
from colibri_kernels.common.layout import LANES, MAX_STREAMS, Floats1D, Floats2D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import exp, sigmoid
from colibri_kernels.cpu.native.memory import address_of, float_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, keep_first, lane_max, lane_sum, read_f32, splat, write_f32

_VECTORS = MAX_STREAMS * LANES  # one for each stream


@helper
def _logits(row: Floats1D, scales: Floats1D, biases: Floats1D, first: int, count: int) -> Floats:
    x, scale = read_f32(address_of(row, first), count), read_f32(address_of(scales, first), count)
    return fma(x, scale, read_f32(address_of(biases, first), count))


@helper
def _sinkhorn(matrix: Floats1D, streams: int, iterations: int, eps: float) -> None:
    """Bring the sums of rows and columns close to 1. A row is a vector, and starts as a softmax."""
    for iteration in range(iterations):
        column_sums = splat(0.0)
        for first in range(0, streams * LANES, LANES):
            row = load(matrix, first)
            if iteration:
                row = row / (splat(lane_sum(row)) + splat(eps))
            store(matrix, first, row)
            column_sums = column_sums + row
        for first in range(0, streams * LANES, LANES):
            store(matrix, first, load(matrix, first) / (column_sums + splat(eps)))


@kernel
def gate_streams(
    start: int, stop: int, x: Floats2D, streams: int, scales: Floats1D, biases: Floats1D, iterations: int, eps: float
) -> None:
    matrix = float_scratch(_VECTORS)
    for token in range(start, stop):
        row = x[token]
        write_f32(address_of(row, 0), streams, sigmoid(_logits(row, scales, biases, 0, streams)) + splat(eps))
        if len(biases) == streams:
            continue
        write_f32(
            address_of(row, streams), streams, splat(2.0) * sigmoid(_logits(row, scales, biases, streams, streams))
        )
        for stream in range(streams):
            logits = keep_first(_logits(row, scales, biases, (2 + stream) * streams, streams), streams, splat(NO_SCORE))
            shares = exp(logits - splat(lane_max(logits)))
            shares = shares / splat(lane_sum(shares)) + splat(eps)
            store(matrix, stream * LANES, keep_first(shares, streams, splat(0.0)))
        _sinkhorn(matrix, streams, iterations, eps)
        for stream in range(streams):
            write_f32(address_of(row, (2 + stream) * streams), streams, load(matrix, stream * LANES))


@kernel
def sum_streams(start: int, stop: int, x: Floats2D, gates: Floats2D, streams: int, dim: int, out: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, dim, LANES):
            total = splat(0.0)
            for stream in range(streams):
                values = read_f32(address_of(x[token], stream * dim + column), dim - column)
                total = fma(splat(gates[token, stream]), values, total)
            store(out[token], column, total)


@kernel
def remix_streams(start: int, stop: int, x: Floats2D, gates: Floats2D, streams: int, dim: int, total: Floats2D) -> None:
    before = float_scratch(_VECTORS)
    for token in range(start, stop):
        for column in range(0, dim, LANES):
            for stream in range(streams):
                store(before, stream * LANES, read_f32(address_of(total[token], stream * dim + column), dim - column))
            for stream in range(streams):
                mixed = splat(gates[token, streams + stream]) * load(x[token], column)
                for source in range(streams):
                    share = splat(gates[token, (2 + source) * streams + stream])
                    mixed = fma(share, load(before, source * LANES), mixed)
                write_f32(address_of(total[token], stream * dim + column), dim - column, mixed)
