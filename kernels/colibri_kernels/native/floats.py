"""Row-major F32, F16 and BF16 weights, at any alignment, multiplied with float32 activations."""

from collections.abc import Callable

from colibri_kernels.layout import LANES, PANEL, Ints1D
from colibri_kernels.native.language import BACKEND, Floats, helper, routine
from colibri_kernels.native.memory import floats_at, int_scratch, ints_at
from colibri_kernels.native.simd import (
    float_registers,
    fma,
    lane_sum,
    prefetch,
    read_bf16,
    read_f16,
    read_f32,
    splat,
    write_f32,
)

ROWS = 2 * BACKEND.product_strips
TOKENS = BACKEND.product_tokens


def _define(prefix: str, item_bytes: int, read: Callable[[int, int], Floats]) -> None:
    @helper
    def step(sums: list[Floats], weights: Ints1D, inputs: Ints1D, tokens: int, column: int, count: int) -> None:
        for row in range(ROWS):
            values = read(weights[row] + column * item_bytes, count)
            for token in range(tokens):
                x = read_f32(inputs[token] + 4 * column, LANES)
                sums[token * ROWS + row] = fma(values, x, sums[token * ROWS + row])

    @helper
    def block(first_row: int, rows: int, columns: int, inputs: Ints1D, tokens: int, out: int, out_stride: int) -> None:
        sums, weights = float_registers(), int_scratch(ROWS)
        for row in range(ROWS):
            weights[row] = first_row + min(row, rows - 1) * columns * item_bytes
            for token in range(tokens):
                sums[token * ROWS + row] = splat(0.0)
        for column in range(0, columns - LANES + 1, LANES):
            prefetch(first_row + ROWS * (columns + column) * item_bytes)
            prefetch(first_row + ROWS * (columns + column + LANES // 2) * item_bytes)
            step(sums, weights, inputs, tokens, column, LANES)
        if columns % LANES:
            step(sums, weights, inputs, tokens, columns - columns % LANES, columns % LANES)
        for token in range(tokens):
            for row in range(ROWS):
                floats_at(out + token * out_stride, ROWS)[row] = lane_sum(sums[token * ROWS + row]) if row < rows else 0

    def product(
        weights: int, rows: int, columns: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int
    ) -> None:
        for row in range(panel * PANEL, (panel + 1) * PANEL, ROWS):
            first_row, target = weights + row * columns * item_bytes, out + row % PANEL * 4
            left, token = rows - row, 0
            while token < tokens:
                some = ints_at(inputs + 8 * token, TOKENS)
                if tokens - token >= TOKENS:
                    block(first_row, left, columns, some, TOKENS, target + token * out_stride, out_stride)
                    token += TOKENS
                else:
                    block(first_row, left, columns, some, 1, target + token * out_stride, out_stride)
                    token += 1

    def row(weights: int, columns: int, index: int, out: int) -> None:
        for column in range(0, columns, LANES):
            write_f32(
                out + 4 * column, LANES, read(weights + (index * columns + column) * item_bytes, columns - column)
            )

    routine(product, prefix)
    routine(row, prefix)


_define("f32_", 4, read_f32)
_define("f16_", 2, read_f16)
_define("bf16_", 2, read_bf16)
