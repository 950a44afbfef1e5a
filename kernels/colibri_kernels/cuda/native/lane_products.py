"""Products for floats and for codes that lie row by row, in which a row is summed in 16 lanes.

A half warp stands for the CPU's vector. The order of these sums has no place for tensor cores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from colibri_kernels.common.layout import GROUP, LANES
from colibri_kernels.cuda.native.instructions import ZERO, as_float, div_mod, dot4, emit_widen, fma, multiply, to_float
from colibri_kernels.cuda.native.language import I32, I64, Builder, Floats, Longs, device, primitive, ptx
from colibri_kernels.cuda.native.maths import (
    GROUP_WORDS,
    SCALE_WORD,
    ceil_div,
    lane,
    lane_sum,
    padded,
    quantised_groups,
)
from colibri_kernels.cuda.native.memory import (
    at,
    block_x,
    float_registers,
    floats_at,
    long_registers,
    thread,
)
from colibri_kernels.cuda.native.products import Matrix, Tile, activations_at, matrix_of, matrix_row, write_result
from colibri_kernels.cuda.native.unpacking import UnpackEight
from colibri_kernels.cuda.tuning import LOADS_IN_FLIGHT, MATRIX_ROWS, PRODUCT_THREADS, ROW_THREADS, VECTOR_ROWS
from colibri_kernels.quant.float_types import ITEM_BYTES

_HALF_WARPS = PRODUCT_THREADS // LANES
_Eight = tuple[int, int, float]  # codes, and their scale


class Lanes(NamedTuple):
    """What the products need to know of an encoding. At each step, a lane takes `columns` columns."""

    columns: int
    read_weights: Callable[[Matrix, int, int], Any]  # from a row and a column
    read_x: Callable[[Floats, int, int], Any]  # from a row of activations, its columns, and a column
    accumulate: Callable[[Any, Any, float], float]
    decode: Callable[[Matrix, int, int], float]  # one weight


def _float_reader(float_type: str) -> Callable[[int, int], float]:
    item_bytes = ITEM_BYTES[float_type]

    @primitive
    def read(builder: Builder, address: int, index: int) -> float:
        place = builder.add(address, builder.mul(index, I64(item_bytes)))
        return emit_widen(builder, float_type, ptx(builder, f"ld.global.nc.u{8 * item_bytes} $0, [$1];", [I32], place))

    return read


@device
def _read_float(x: Floats, columns: int, column: int) -> float:
    return x[column]


def floats(float_type: str) -> Lanes:
    read = _float_reader(float_type)

    @device
    def read_weight(matrix: Matrix, row: int, column: int) -> float:
        return read(matrix.codes, row * matrix.columns + column)

    return Lanes(1, read_weight, _read_float, fma, read_weight)


def transposed(float_type: str) -> Lanes:
    read = _float_reader(float_type)

    @device
    def read_weight(matrix: Matrix, row: int, column: int) -> float:
        return read(matrix.codes, column * matrix.rows + row)

    return Lanes(1, read_weight, _read_float, fma, read_weight)


def fp8(scale_type: str) -> Lanes:
    read_code = _float_reader("e4m3")
    read_scale = _float_reader(scale_type)

    @device
    def read_weight(matrix: Matrix, row: int, column: int) -> float:
        # A scale serves 32 columns, 128, or the whole row. A shift spares a division for each weight.
        shift = 5 if matrix.scale_columns == 32 else 7 if matrix.scale_columns == 128 else 31
        first = div_mod(row, matrix.scale_rows)[0] * ceil_div(matrix.columns, matrix.scale_columns)
        scale = read_scale(matrix.scales, first + (column >> shift))
        return multiply(read_code(matrix.codes, row * matrix.columns + column), scale)

    return Lanes(1, read_weight, _read_float, fma, read_weight)


@device
def _read_eight(x: Floats, columns: int, column: int) -> _Eight:
    group, within = div_mod(column, GROUP)
    words = at(quantised_groups(x, columns), group * GROUP_WORDS)
    return words[within >> 2], words[(within >> 2) + 1], as_float(words[SCALE_WORD])


@device
def _add_eight(weights: _Eight, x: _Eight, total: float) -> float:
    return fma(to_float(dot4(weights[1], x[1], dot4(weights[0], x[0], 0))), multiply(weights[2], x[2]), total)


def packed_rows(unpack: UnpackEight) -> Lanes:
    @device
    def read_weights(matrix: Matrix, row: int, column: int) -> _Eight:
        low, high = unpack(matrix.codes, matrix.columns, row, column)
        index = row * ceil_div(matrix.columns, matrix.scale_columns) + div_mod(column, matrix.scale_columns)[0]
        return low, high, floats_at(matrix.scales)[index]

    @device
    def decode(matrix: Matrix, row: int, column: int) -> float:
        low, high, scale = read_weights(matrix, row, column & -8)
        return multiply(to_float(dot4(high if column & 4 else low, 1 << 8 * (column & 3), 0)), scale)

    return Lanes(8, read_weights, _read_eight, _add_eight, decode)


def _product(encoding: Lanes, rows: int, tokens: int, steps: int) -> Callable[[Tile], None]:
    """A half warp keeps the sums of `rows` rows by `tokens` tokens. Its loop is unrolled `steps` times."""
    lane_columns, read_weights, read_x, accumulate, _ = encoding
    step_columns = LANES * lane_columns
    sum_count = rows * tokens

    @device
    def add_step(tile: Tile, top: int, inputs: Longs, column: int, sums: Floats) -> None:
        columns = tile.matrix.columns
        real_column = min(column, columns - 1 & -lane_columns)  # past the end it is the last, which spares a branch
        for row in range(rows):
            weights = read_weights(tile.matrix, matrix_row(tile, top + row), real_column)
            for token in range(tokens):
                index = row * tokens + token
                total = accumulate(weights, read_x(floats_at(inputs[token]), columns, real_column), sums[index])
                sums[index] = total if column < columns else sums[index]

    @device
    def multiply_tile(tile: Tile) -> None:
        sums = float_registers(sum_count)
        inputs = long_registers(tokens)
        top = div_mod(thread(), LANES)[0] * rows
        is_needed = top & -2 * rows < tile.rows  # by either half of this warp
        for first in range(0, tile.tokens, tokens):
            for token in range(tokens):
                inputs[token] = activations_at(tile, first + token)
            for index in range(sum_count):
                sums[index] = ZERO
            for start in range(0, tile.matrix.columns if is_needed else 0, steps * step_columns):
                for step in range(steps):
                    add_step(tile, top, inputs, start + step * step_columns + lane() * lane_columns, sums)
            for index in range(sum_count):
                total = lane_sum(sums[index])
                if lane() == 0:
                    write_result(tile, first + index % tokens, top + index // tokens, total)

    return multiply_tile


def vector_product(encoding: Lanes) -> Callable[[Tile], None]:
    return _product(encoding, VECTOR_ROWS // _HALF_WARPS, 1, LOADS_IN_FLIGHT if encoding.columns == 1 else 4)


def matrix_product(encoding: Lanes) -> Callable[[Tile], None]:
    return _product(encoding, MATRIX_ROWS // _HALF_WARPS, 4, 1)


def row_decoder(encoding: Lanes) -> Callable[..., None]:
    decode = encoding.decode

    def decode_rows(part: Longs, rows: Longs, gain: float, out: Floats, width: int) -> None:
        """Row `block_x` of `out` gets the matrix's row `rows[block_x]`, times `gain`."""
        matrix = matrix_of(part, 0)
        columns = matrix.columns
        for column in range(thread(), padded(columns), ROW_THREADS):
            value = multiply(decode(matrix, rows[block_x()], column), gain) if column < columns else ZERO
            out[block_x() * width + column] = value

    return decode_rows
