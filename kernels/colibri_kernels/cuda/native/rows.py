"""Kernels that treat each token's row alone. `block_x` is the token, and a `width` is the floats in a row."""

from numba import cuda

from colibri_kernels.common.layout import LANES
from colibri_kernels.cuda.abi import COPY_WORDS, WARP
from colibri_kernels.cuda.native.instructions import (
    ONE,
    ZERO,
    add,
    div_mod,
    divide,
    fma,
    multiply,
    square_root,
    subtract,
    to_float,
)
from colibri_kernels.cuda.native.language import Floats, Longs, Words, device, kernel
from colibri_kernels.cuda.native.maths import (
    activated,
    gated,
    lane,
    lane_sum,
    padded,
    read_or_zero,
    sigmoid,
    soft_capped,
    write_activation,
)
from colibri_kernels.cuda.native.memory import at, block_x, block_y, floats_at, thread
from colibri_kernels.cuda.tuning import LOADS_IN_FLIGHT, ROW_THREADS


@device
def own_column() -> int:
    """For kernels that give a thread to each column."""
    return block_y() * ROW_THREADS + thread()


@device
def reciprocal_deviation(x: Floats, columns: int, mean: float, eps: float) -> float:
    """Every half warp works this out for itself, which spares a barrier."""
    squares = ZERO
    for first in range(0, columns, LOADS_IN_FLIGHT * LANES):
        for step in range(LOADS_IN_FLIGHT):
            column = first + step * LANES + lane()
            value = subtract(x[min(column, columns - 1)], mean)
            squares = fma(value, value, squares) if column < columns else squares
    return divide(1.0, square_root(add(divide(lane_sum(squares), to_float(columns)), eps)))


@kernel
def rms_norm(
    x: Floats, x_width: int, row_indices: Longs, weight: Floats, columns: int, eps: float, out: Floats, out_width: int
) -> None:
    source = at(x, row_indices[block_x()] * x_width)
    reciprocal = reciprocal_deviation(source, columns, ZERO, eps)
    for column in range(thread(), padded(columns), ROW_THREADS):
        value = multiply(multiply(source[column], reciprocal), read_or_zero(weight, column, columns))
        write_activation(at(out, block_x() * out_width), columns, column, value)


@kernel
def norm_slices(x: Floats, width: int, weight: Floats, columns: int, eps: float) -> None:
    """An RMS norm in place. `block_y` is the slice."""
    values = at(x, block_x() * width + block_y() * columns)
    reciprocal = reciprocal_deviation(values, columns, ZERO, eps)
    cuda.syncthreads()
    for column in range(thread(), columns, WARP):
        values[column] = multiply(multiply(values[column], reciprocal), weight[column])


@kernel
def layer_norm(x: Floats, width: int, weight: Floats, bias: Floats, columns: int, eps: float) -> None:
    values = at(x, block_x() * width)
    total = ZERO
    for column in range(lane(), columns, LANES):
        total = add(total, values[column])
    mean = divide(lane_sum(total), to_float(columns))
    reciprocal = reciprocal_deviation(values, columns, mean, eps)
    cuda.syncthreads()
    for column in range(thread(), columns, WARP):
        values[column] = fma(multiply(subtract(values[column], mean), reciprocal), weight[column], bias[column])


@kernel
def gate_rows(both: Floats, columns: int, activation: Floats, out: Floats, out_width: int) -> None:
    gates = at(both, block_x() * 2 * padded(columns))
    column = own_column()
    if column < padded(columns):
        value = activated(gates[column], gates[padded(columns) + column], activation)
        write_activation(at(out, block_x() * out_width), columns, column, value)


@kernel
def activate_rows(x: Floats, x_width: int, columns: int, activation: Floats, out: Floats, out_width: int) -> None:
    column = own_column()
    if column < padded(columns):
        value = activated(x[block_x() * x_width + column], ONE, activation)
        write_activation(at(out, block_x() * out_width), columns, column, value)


@kernel
def gate_experts(
    both: Floats,
    columns: int,
    is_interleaved: int,
    rows: Longs,
    chosen: Longs,
    biases: int,
    activation: Floats,
    out: Floats,
    out_width: int,
) -> None:
    """`block_x` is a token's choice of an expert. `rows` has its row of `both` and `out`. `biases` may be 0."""
    row = rows[block_x()]
    products = at(both, row * 2 * padded(columns))
    column = own_column()
    if column < padded(columns):
        gate = products[2 * column if is_interleaved else column]
        up = products[2 * column + 1 if is_interleaved else padded(columns) + column]
        if biases:
            own = at(floats_at(biases), chosen[block_x()] * 2 * padded(columns))
            gate, up = add(gate, own[column]), add(up, own[padded(columns) + column])
        value = activated(gate, up, activation)
        write_activation(at(out, row * out_width), columns, column, value)


@kernel
def apply_gate(
    x: Floats, width: int, gates: Floats, gates_width: int, columns: Longs, count: int, is_silu: int
) -> None:
    row = at(x, block_x() * width)
    column = own_column()
    if column < padded(count):
        gate = gates[block_x() * gates_width + columns[min(column, count - 1)]]
        value = gated(gate, row[column], 1.0, 0.0) if is_silu else multiply(sigmoid(gate), row[column])
        write_activation(row, count, column, value if column < count else ZERO)


@kernel
def gather_columns(x: Floats, x_width: int, columns: Longs, count: int, out: Floats, out_width: int) -> None:
    if own_column() < count:
        out[block_x() * out_width + own_column()] = x[block_x() * x_width + columns[own_column()]]


@kernel
def quantize_rows(x: Floats, width: int, columns: int) -> None:
    row = at(x, block_x() * width)
    if own_column() < padded(columns):
        write_activation(row, columns, own_column(), row[own_column()])


@kernel
def split_rows(x: Floats, x_width: int, groups: int, columns: int, out: Floats, out_width: int) -> None:
    """`block_x` is a row of `out`, which gets the activations of one run of a token's columns."""
    token, group = div_mod(block_x(), groups)
    if own_column() < padded(columns):
        value = read_or_zero(at(x, token * x_width + group * columns), own_column(), columns)
        write_activation(at(out, block_x() * out_width), columns, own_column(), value)


@kernel
def copy_columns(x: Floats, x_width: int, columns: int, scale: float, out: Floats, out_width: int) -> None:
    if own_column() < columns:
        out[block_x() * out_width + own_column()] = multiply(x[block_x() * x_width + own_column()], scale)


@kernel
def clear(x: Floats, width: int) -> None:
    if own_column() < width:
        x[block_x() * width + own_column()] = ZERO


@kernel
def soft_cap(x: Floats, width: int, cap: float) -> None:
    if own_column() < width:
        index = block_x() * width + own_column()
        x[index] = soft_capped(x[index], cap)


@kernel
def add_bias(bias: Floats, x: Floats, width: int) -> None:
    if own_column() < width:
        index = block_x() * width + own_column()
        x[index] = add(x[index], bias[own_column()])


@kernel
def add_scaled(x: Floats, x_width: int, scale: float, total: Floats, width: int) -> None:
    if own_column() < width:
        index = block_x() * width + own_column()
        total[index] = fma(x[block_x() * x_width + own_column()], scale, total[index])


@device
def rotated(a: float, b: float, rope_table: Floats, pairs: int, pair: int) -> tuple[float, float]:
    cos = rope_table[2 * pairs * block_x() + pair]
    sin = rope_table[2 * pairs * block_x() + pairs + pair]
    return subtract(multiply(a, cos), multiply(b, sin)), add(multiply(b, cos), multiply(a, sin))


@kernel
def rotate(x: Floats, width: int, heads: int, stride: int, rope_table: Floats, pairs: int, is_interleaved: int) -> None:
    head, pair = div_mod(own_column(), pairs)
    if head < heads:
        first = block_x() * width + head * stride + (2 * pair if is_interleaved else pair)
        second = first + (1 if is_interleaved else pairs)
        x[first], x[second] = rotated(x[first], x[second], rope_table, pairs, pair)


@kernel
def copy_words(source: Words, target: Words, count: int) -> None:
    """Either side may be page-locked RAM. In a graph, a kernel follows another sooner than a copy engine would."""
    for step in range(COPY_WORDS):
        index = (block_x() * COPY_WORDS + step) * ROW_THREADS + thread()
        if index < count:
            target[index] = source[index]
