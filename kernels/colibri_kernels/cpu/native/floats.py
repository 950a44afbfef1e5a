"""Row-major F32, F16, BF16 and FP8 weights, at any alignment, multiplied with float32 activations."""

from collections.abc import Callable

from colibri_kernels.common.layout import ADDRESS, COLUMNS, FP8_BLOCK, LANES, MATRIX_WORDS, PANEL, ROWS, SCALES, Ints1D
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, routine
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import floats_at, int_scratch, ints_at
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    lane_sum,
    prefetch,
    read_bf16,
    read_e4m3,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f32,
)

BLOCK_ROWS = 2 * BACKEND.product_strips  # rows that are multiplied together
BLOCK_TOKENS = BACKEND.product_tokens


@helper
def _scales_of_row(descriptor: Ints1D, index: int) -> int:
    return descriptor[SCALES] + 4 * (index // FP8_BLOCK) * ceil_div(descriptor[COLUMNS], FP8_BLOCK)


def _define(prefix: str, element_bytes: int, read: Callable[[int, int], Floats], is_scaled: bool = False) -> None:
    @helper
    def decode(row: int, scales: int, column: int, count: int) -> Floats:
        values = read(row + column * element_bytes, count)
        return values * repeat_f32(scales + 4 * (column // FP8_BLOCK)) if is_scaled else values

    @helper
    def step(
        sums: list[Floats], weights: Ints1D, scales: int, inputs: Ints1D, tokens: int, column: int, count: int
    ) -> None:
        for row in range(BLOCK_ROWS):
            values = decode(weights[row], scales, column, count)
            for token in range(tokens):
                x = read_f32(inputs[token] + 4 * column, LANES)
                sums[token * BLOCK_ROWS + row] = fma(values, x, sums[token * BLOCK_ROWS + row])

    @helper
    def multiply_block(
        descriptor: Ints1D, base: int, first: int, inputs: Ints1D, tokens: int, out: int, out_stride: int
    ) -> None:
        sums = float_registers()
        weights = int_scratch(BLOCK_ROWS)
        rows, columns = descriptor[ROWS], descriptor[COLUMNS]
        scales = base + _scales_of_row(descriptor, min(first, rows - 1))
        for row in range(BLOCK_ROWS):
            weights[row] = base + descriptor[ADDRESS] + min(first + row, rows - 1) * columns * element_bytes
            for token in range(tokens):
                sums[token * BLOCK_ROWS + row] = splat(0.0)
        for column in range(0, columns - LANES + 1, LANES):
            for line in range(0, BLOCK_ROWS * LANES * element_bytes, 64):
                prefetch(weights[0] + BLOCK_ROWS * (columns + column) * element_bytes + line)
            step(sums, weights, scales, inputs, tokens, column, LANES)
        if columns % LANES:
            step(sums, weights, scales, inputs, tokens, columns - columns % LANES, columns % LANES)
        for token in range(tokens):
            results = floats_at(out + token * out_stride, BLOCK_ROWS)
            for row in range(BLOCK_ROWS):
                results[row] = lane_sum(sums[token * BLOCK_ROWS + row]) if first + row < rows else 0

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        for row in range(panel * PANEL, (panel + 1) * PANEL, BLOCK_ROWS):
            token = 0
            while token < tokens:
                block_inputs = ints_at(inputs + 8 * token, BLOCK_TOKENS)
                target = out + row % PANEL * 4 + token * out_stride
                if tokens - token >= BLOCK_TOKENS:
                    multiply_block(descriptor, base, row, block_inputs, BLOCK_TOKENS, target, out_stride)
                    token += BLOCK_TOKENS
                else:
                    multiply_block(descriptor, base, row, block_inputs, 1, target, out_stride)
                    token += 1

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        columns = descriptor[COLUMNS]
        scales = _scales_of_row(descriptor, index)
        weights = descriptor[ADDRESS] + index * columns * element_bytes
        for column in range(0, columns - LANES + 1, LANES):
            write_f32(out + 4 * column, LANES, decode(weights, scales, column, LANES))
        rest = columns % LANES
        if rest:
            write_f32(out + 4 * (columns - rest), LANES, decode(weights, scales, columns - rest, rest))

    routine(product, prefix)
    routine(row, prefix)


_define("f32_", 4, read_f32)
_define("f16_", 2, read_f16)
_define("bf16_", 2, read_bf16)
_define("fp8_", 1, read_e4m3, is_scaled=True)
