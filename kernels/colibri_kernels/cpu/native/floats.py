"""The loops for row-major floats, at any alignment, which are multiplied with float32 activations."""

from collections.abc import Callable
from typing import NamedTuple

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    LANES,
    MATRIX_WORDS,
    PANEL,
    ROWS,
    SCALE_COLUMNS,
    SCALE_ROWS,
    SCALES,
    Ints1D,
)
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, routine
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, float_scratch, floats_at, int_scratch, ints_at
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    lane_sum,
    prefetch,
    read_e4m3,
    read_f32,
    repeat_f32,
    splat,
    write_f32,
)
from colibri_kernels.quant.float_types import ITEM_BYTES

BLOCK_ROWS = 2 * BACKEND.product_strips  # rows that are multiplied together
# Where a vector takes several registers, the sums of four tokens would leave none for the weights.
BLOCK_TOKENS = BACKEND.product_tokens if BACKEND.product_strips == 2 else min(3, BACKEND.product_tokens)
_DECODED_ROWS, _DECODED_COLUMNS = 8, 8192
_DECODED_VALUES = _DECODED_ROWS * _DECODED_COLUMNS + LANES

Read = Callable[[int, int], Floats]  # so many values from an address
ReadScale = Callable[[int], Floats]


@helper
def _first_scale(descriptor: Ints1D, row: int) -> int:
    return row // descriptor[SCALE_ROWS] * ceil_div(descriptor[COLUMNS], descriptor[SCALE_COLUMNS])


class _Loops(NamedTuple):
    multiply_rows: Callable[[Ints1D, int, int, int, int, int, int, int], None]
    decode_row: Callable[[Ints1D, int, int, int], None]


def _loops(element_bytes: int, read: Read, scale_bytes: int, read_scale: ReadScale) -> _Loops:
    """Columns are taken in runs that share a scale. Without scales, `scale_bytes` is 0 and a row is one run."""

    @helper
    def decode(row: int, scale: Floats, column: int, count: int) -> Floats:
        values = read(row + column * element_bytes, count)
        return values * scale if scale_bytes else values

    @helper
    def step(
        sums: list[Floats], weights: Ints1D, scales: list[Floats], inputs: Ints1D, tokens: int, column: int, count: int
    ) -> None:
        for row in range(BLOCK_ROWS):
            values = decode(weights[row], scales[row], column, count)
            for token in range(tokens):
                x = read_f32(inputs[token] + 4 * column, LANES)
                sums[token * BLOCK_ROWS + row] = fma(values, x, sums[token * BLOCK_ROWS + row])

    @helper
    def multiply_block(
        descriptor: Ints1D, base: int, first: int, inputs: Ints1D, tokens: int, out: int, out_stride: int
    ) -> None:
        sums = float_registers()
        scales = float_registers()
        weights = int_scratch(BLOCK_ROWS)
        next_scales = int_scratch(BLOCK_ROWS)
        rows, columns = descriptor[ROWS], descriptor[COLUMNS]
        for row in range(BLOCK_ROWS):
            index = min(first + row, rows - 1)
            weights[row] = base + descriptor[ADDRESS] + index * columns * element_bytes
            next_scales[row] = base + descriptor[SCALES] + scale_bytes * _first_scale(descriptor, index)
            for token in range(tokens):
                sums[token * BLOCK_ROWS + row] = splat(0.0)
        run = descriptor[SCALE_COLUMNS]
        for number in range(ceil_div(columns, run)):
            for row in range(BLOCK_ROWS if scale_bytes else 0):
                scales[row] = read_scale(next_scales[row])
                next_scales[row] += scale_bytes
            for column in range(number * run, min((number + 1) * run, columns) - LANES + 1, LANES):
                for line in range(0, BLOCK_ROWS * LANES * element_bytes, 64):
                    prefetch(weights[0] + BLOCK_ROWS * (columns + column) * element_bytes + line)
                step(sums, weights, scales, inputs, tokens, column, LANES)
        if columns % LANES:
            step(sums, weights, scales, inputs, tokens, columns - columns % LANES, columns % LANES)
        for token in range(tokens):
            results = floats_at(out + token * out_stride, BLOCK_ROWS)
            for row in range(BLOCK_ROWS):
                results[row] = lane_sum(sums[token * BLOCK_ROWS + row]) if first + row < rows else 0

    @helper
    def multiply_rows(
        descriptor: Ints1D, base: int, first: int, count: int, inputs: int, tokens: int, out: int, out_stride: int
    ) -> None:
        token = 0
        while token < tokens:  # A few tokens stay in the L1 cache, and the rows in L2.
            block_inputs = ints_at(inputs + 8 * token, BLOCK_TOKENS)
            is_whole = tokens - token >= BLOCK_TOKENS
            for row in range(first, first + count, BLOCK_ROWS):
                target = out + (row - first) * 4 + token * out_stride
                if is_whole:
                    multiply_block(descriptor, base, row, block_inputs, BLOCK_TOKENS, target, out_stride)
                else:
                    multiply_block(descriptor, base, row, block_inputs, 1, target, out_stride)
            token += BLOCK_TOKENS if is_whole else 1

    @helper
    def decode_row(descriptor: Ints1D, base: int, index: int, out: int) -> None:
        columns = descriptor[COLUMNS]
        next_scale = base + descriptor[SCALES] + scale_bytes * _first_scale(descriptor, index)
        weights = base + descriptor[ADDRESS] + index * columns * element_bytes
        scale = splat(1.0)
        run = descriptor[SCALE_COLUMNS]
        for number in range(ceil_div(columns, run)):
            if scale_bytes:
                scale = read_scale(next_scale)
                next_scale += scale_bytes
            for column in range(number * run, min((number + 1) * run, columns) - LANES + 1, LANES):
                write_f32(out + 4 * column, LANES, decode(weights, scale, column, LANES))
        rest = columns % LANES
        if rest:
            write_f32(out + 4 * (columns - rest), LANES, decode(weights, scale, columns - rest, rest))

    return _Loops(multiply_rows, decode_row)


_multiply_decoded = _loops(4, read_f32, 0, repeat_f32).multiply_rows


def _define(prefix: str, loops: _Loops, is_slow_to_decode: bool) -> None:
    multiply_rows, decode_row = loops

    @helper
    def decode_and_multiply(
        descriptor: Ints1D, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int
    ) -> None:
        """Each weight is decoded once for all tokens."""
        decoded = int_scratch(MATRIX_WORDS)  # a descriptor of float32 rows
        columns = descriptor[COLUMNS]
        decoded[ADDRESS], decoded[SCALES] = address_of(float_scratch(_DECODED_VALUES), 0), 0
        decoded[ROWS], decoded[COLUMNS] = _DECODED_ROWS, columns
        decoded[SCALE_ROWS], decoded[SCALE_COLUMNS] = 1, columns
        for first in range(panel * PANEL, (panel + 1) * PANEL, _DECODED_ROWS):
            for row in range(_DECODED_ROWS):
                decode_row(descriptor, base, first + row, decoded[ADDRESS] + 4 * row * columns)
            _multiply_decoded(decoded, 0, 0, _DECODED_ROWS, inputs, tokens, out + first % PANEL * 4, out_stride)

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        is_whole = descriptor[ROWS] >= (panel + 1) * PANEL
        if is_slow_to_decode and tokens > BLOCK_TOKENS and descriptor[COLUMNS] <= _DECODED_COLUMNS and is_whole:
            decode_and_multiply(descriptor, base, panel, inputs, tokens, out, out_stride)
        else:
            multiply_rows(descriptor, base, panel * PANEL, PANEL, inputs, tokens, out, out_stride)

    def row(matrix: int, index: int, out: int) -> None:
        decode_row(ints_at(matrix, MATRIX_WORDS), 0, index, out)

    routine(product, prefix)
    routine(row, prefix)


def define_floats(float_type: str, read: Read) -> None:
    _define(f"{float_type}_", _loops(ITEM_BYTES[float_type], read, 0, repeat_f32), is_slow_to_decode=False)


def define_fp8(scale_type: str, read_scale: ReadScale) -> None:
    _define(f"fp8_{scale_type}_", _loops(1, read_e4m3, ITEM_BYTES[scale_type], read_scale), is_slow_to_decode=True)
