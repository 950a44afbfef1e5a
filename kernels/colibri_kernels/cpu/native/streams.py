"""The kernels of hyper-connections. A work item is a token. A stream needn't start on a vector."""

from colibri_kernels.common.constants import SMALLEST_SCORE
from colibri_kernels.common.layout import LANES, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import gated, quantize_row, sigmoid
from colibri_kernels.cpu.native.memory import address_of, load, store
from colibri_kernels.cpu.native.simd import (
    absolute,
    fma,
    keep_first,
    lane_sum,
    maximum,
    read_f32,
    splat,
    square_root,
    where_less,
    write_f32,
)


@helper
def _read(row: Floats1D, index: int, count: int) -> Floats:
    return read_f32(address_of(row, index), count)


@helper
def _write(row: Floats1D, index: int, count: int, x: Floats) -> None:
    write_f32(address_of(row, index), count, x)


@helper
def _dot(a: Floats1D, b: Floats1D, first: int, dim: int) -> Floats:
    sums = splat(0.0)
    for column in range(0, dim, LANES):
        sums = fma(_read(a, first + column, dim - column), _read(b, first + column, dim - column), sums)
    return splat(lane_sum(sums))


@kernel
def norm_streams(
    start: int, stop: int, x: Floats2D, row_indices: Ints1D, streams: int, weight: Floats1D, eps: float, out: Floats2D
) -> None:
    dim = len(weight) // streams
    for token in range(start, stop):
        source = x[row_indices[token]]
        for stream in range(streams):
            reciprocal = splat(1.0) / square_root(_dot(source, source, stream * dim, dim) / splat(dim) + splat(eps))
            for column in range(0, dim, LANES):
                index, count = stream * dim + column, dim - column
                _write(out[token], index, count, _read(source, index, count) * reciprocal * _read(weight, index, count))
        quantize_row(out[token], len(weight))


@kernel
def silu_rows(start: int, stop: int, x: Floats2D, columns: int, divisor: float, out: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, columns, LANES):
            values = gated(load(x[token], column) / splat(divisor), splat(1.0), 1.0, 0.0)
            store(out[token], column, keep_first(values, columns - column, splat(0.0)))
        quantize_row(out[token], columns)


@kernel
def mix_streams(start: int, stop: int, x: Floats2D, gates: Floats2D, streams: int, dim: int, out: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, dim, LANES):
            total = splat(0.0)
            for stream in range(streams):
                index, count = stream * dim + column, dim - column
                total = fma(sigmoid(_read(gates[token], index, count)), _read(x[token], index, count), total)
            store(out[token], column, total / splat(streams))
        quantize_row(out[token], dim)


@kernel
def add_to_streams(
    start: int, stop: int, x: Floats2D, gates: Floats2D, first: int, streams: int, dim: int, total: Floats2D
) -> None:
    for token in range(start, stop):
        for stream in range(streams):
            factor = splat(2.0) * sigmoid(splat(gates[token, first + stream]) / splat(streams))
            for column in range(0, dim, LANES):
                index, count = stream * dim + column, dim - column
                _write(
                    total[token], index, count, fma(load(x[token], column), factor, _read(total[token], index, count))
                )


@kernel
def gate_by_score(
    start: int, stop: int, queries: Floats2D, keys: Floats2D, values: Floats2D, streams: int, dim: int, out: Floats2D
) -> None:
    zero = splat(0.0)
    for token in range(start, stop):
        for stream in range(streams):
            score = _dot(queries[token], keys[token], stream * dim, dim) / square_root(splat(dim))
            root = square_root(maximum(absolute(score), splat(SMALLEST_SCORE)))
            factor = sigmoid(where_less(score, zero, zero - root, where_less(zero, score, root, zero)))
            for column in range(0, dim, LANES):
                _write(out[token], stream * dim + column, dim - column, factor * load(values[token], column))
