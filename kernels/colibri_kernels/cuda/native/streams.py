"""The kernels of hyper-connections. `block_x` is the token, and a `width` is the floats in a row."""

from colibri_kernels.common.constants import SMALLEST_SCORE
from colibri_kernels.common.layout import LANES
from colibri_kernels.cuda.native.instructions import (
    ZERO,
    divide,
    fma,
    multiply,
    square_root,
    subtract,
    to_float,
    where_less,
)
from colibri_kernels.cuda.native.language import Floats, Longs, kernel
from colibri_kernels.cuda.native.maths import gated, lane, lane_sum, maximum, padded, sigmoid, write_activation
from colibri_kernels.cuda.native.memory import at, block_x, block_y, thread
from colibri_kernels.cuda.native.rows import own_column, reciprocal_deviation
from colibri_kernels.cuda.tuning import ROW_THREADS


def norm_streams(
    x: Floats, x_width: int, row_indices: Longs, weight: Floats, dim: int, eps: float, out: Floats, out_width: int
) -> None:
    """`block_y` is the stream. `out` gets only float32 values."""
    first = block_y() * dim
    source = at(x, row_indices[block_x()] * x_width + first)
    reciprocal = reciprocal_deviation(source, dim, ZERO, eps)
    for column in range(thread(), dim, ROW_THREADS):
        value = multiply(multiply(source[column], reciprocal), weight[first + column])
        out[block_x() * out_width + first + column] = value


def silu_rows(x: Floats, x_width: int, columns: int, divisor: float, out: Floats, out_width: int) -> None:
    column = own_column()
    if column < padded(columns):
        value = gated(divide(x[block_x() * x_width + column], divisor), 1.0, 1.0, 0.0)
        write_activation(at(out, block_x() * out_width), columns, column, value if column < columns else ZERO)


def mix_streams(
    x: Floats, x_width: int, gates: Floats, gates_width: int, streams: int, dim: int, out: Floats, out_width: int
) -> None:
    column = own_column()
    if column < padded(dim):
        total = ZERO
        for stream in range(streams if column < dim else 0):
            index = stream * dim + column
            total = fma(sigmoid(gates[block_x() * gates_width + index]), x[block_x() * x_width + index], total)
        write_activation(at(out, block_x() * out_width), dim, column, divide(total, to_float(streams)))


def add_to_streams(
    x: Floats, x_width: int, gates: Floats, gates_width: int, streams: int, dim: int, total: Floats, width: int
) -> None:
    column = own_column()
    for stream in range(streams if column < dim else 0):
        factor = multiply(2.0, sigmoid(divide(gates[block_x() * gates_width + stream], to_float(streams))))
        index = block_x() * width + stream * dim + column
        total[index] = fma(x[block_x() * x_width + column], factor, total[index])


def gate_by_score(
    queries: Floats, keys: Floats, width: int, values: Floats, values_width: int, dim: int, out: Floats, out_width: int
) -> None:
    """`block_y` is the stream. Every half warp works the score out for itself."""
    first = block_x() * width + block_y() * dim
    product = ZERO
    for column in range(lane(), dim, LANES):
        product = fma(queries[first + column], keys[first + column], product)
    score = divide(lane_sum(product), square_root(to_float(dim)))
    root = square_root(maximum(maximum(score, subtract(0.0, score)), SMALLEST_SCORE))
    factor = sigmoid(where_less(score, 0.0, subtract(0.0, root), where_less(0.0, score, root, 0.0)))
    for column in range(thread(), dim, ROW_THREADS):
        value = multiply(factor, values[block_x() * values_width + column])
        out[block_x() * out_width + block_y() * dim + column] = value


for _function in (norm_streams, silu_rows, mix_streams, add_to_streams, gate_by_score):
    kernel(_function, library="streams")
