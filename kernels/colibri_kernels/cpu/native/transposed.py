"""Floats that are stored column by column. A vector holds 16 rows, and the sums have the bits of row-major floats."""

from colibri_kernels.common.layout import ADDRESS, COLUMNS, LANES, MATRIX_WORDS, PANEL, ROWS
from colibri_kernels.cpu.native.floats import Read
from colibri_kernels.cpu.native.language import routine
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import float_scratch, floats_at, ints_at, load, store
from colibri_kernels.cpu.native.simd import fma, lane, read_bf16, read_f16, read_f32, repeat_f32, splat, write_f32
from colibri_kernels.quant.float_types import ITEM_BYTES

_SUMS = LANES * LANES


def _define(float_type: str, read: Read) -> None:
    item_bytes = ITEM_BYTES[float_type]

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        rows = descriptor[ROWS]
        sums = float_scratch(_SUMS)  # a vector for each lane of a row-major dot
        for token in range(tokens):
            x = ints_at(inputs, tokens)[token]
            for first in range(panel * PANEL, (panel + 1) * PANEL, LANES):
                for at in range(0, _SUMS, LANES):
                    store(sums, at, splat(0.0))
                for column in range(descriptor[COLUMNS]):
                    weights = read(base + descriptor[ADDRESS] + (column * rows + first) * item_bytes, rows - first)
                    at = column % LANES * LANES
                    store(sums, at, fma(weights, repeat_f32(x + 4 * column), load(sums, at)))
                half = _SUMS // 2
                while half >= LANES:
                    for at in range(0, half, LANES):
                        store(sums, at, load(sums, at) + load(sums, half + at))
                    half //= 2
                write_f32(out + token * out_stride + 4 * (first % PANEL), LANES, load(sums, 0))

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        columns = descriptor[COLUMNS]
        values = floats_at(out, ceil_div(columns, LANES) * LANES)
        for column in range(len(values)):
            address = descriptor[ADDRESS] + (column * descriptor[ROWS] + index) * item_bytes
            values[column] = lane(read(address, int(column < columns)), 0)

    routine(product, f"{float_type}_transposed_")
    routine(row, f"{float_type}_transposed_")


_define("f32", read_f32)
_define("f16", read_f16)
_define("bf16", read_bf16)
