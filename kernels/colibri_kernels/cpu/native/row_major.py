"""The loops that integer encodings share when they are stored row by row, with their float32 scales apart.

A step is 128 columns of a row. Its codes fill two vectors, so that lane i of both holds columns 8i to 8i + 7, in the
order that is cheapest to unpack. The activations are laid out to match, once for each panel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    GROUP,
    GROUP_BYTES,
    GROUP_SCALE_AT,
    LANES,
    MATRIX_WORDS,
    MAX_PACKED_COLUMNS,
    PANEL,
    ROWS,
    SCALE_COLUMNS,
    SCALES,
    Ints1D,
)
from colibri_kernels.cpu.native.bits import read_halves, repeat_byte, shuffler
from colibri_kernels.cpu.native.language import BACKEND, Bytes, Floats, helper, routine
from colibri_kernels.cpu.native.maths import ceil_div, padded
from colibri_kernels.cpu.native.memory import address_of, copy_bytes, floats_at, int_scratch, ints_at
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    integer_dot,
    keep_first,
    lane_sum,
    prefetch,
    read_f32,
    read_i8,
    read_i32,
    repeat_f32,
    repeat_int,
    splat,
    subtract,
    to_floats,
    write_f32,
    write_i32,
)
from colibri_kernels.quant.kinds import Encoding

STEP = 8 * LANES
# The rows and tokens that are multiplied together. Their sums must fit the registers.
BLOCK_ROWS = 4 if BACKEND.product_strips == 2 else 1
BLOCK_TOKENS = 4

# A step of one token's activations, as four vectors.
_FIRST_CODES, _SECOND_CODES, _OFFSETS, _SCALES, _ARRANGED_BYTES = range(0, 320, 64)
_ARRANGED_WORDS = BLOCK_TOKENS * MAX_PACKED_COLUMNS // STEP * _ARRANGED_BYTES // 8
_SUBGROUPS = MAX_PACKED_COLUMNS // LANES
_TAIL_WORDS = BLOCK_ROWS * STEP // 8


class Packing(NamedTuple):
    encoding: Encoding
    dot: str  # see integer_dot
    order: Sequence[int]  # the column of each code of a step
    read: Callable[[int, int], Bytes]  # a step's address, and which of its two vectors
    subgroup: int = 64  # the number of columns that always share a scale


_begin_sum, _add_to_sum, _end_sum = integer_dot("unsigned")


@helper
def _find_scales(descriptor: Ints1D, subgroup: int, scale_offsets: Ints1D) -> None:
    """Note each subgroup's offset in a row's scales. Those past the row's end take the last."""
    place = 0
    end = descriptor[SCALE_COLUMNS]
    for index in range(ceil_div(descriptor[COLUMNS], STEP) * (STEP // subgroup)):
        if index * subgroup >= end and end < descriptor[COLUMNS]:
            place, end = place + 4, end + descriptor[SCALE_COLUMNS]
        scale_offsets[index] = place


def define(packing: Packing) -> None:
    _define_product(packing)
    _define_row(packing)


def _define_product(packing: Packing) -> None:
    encoding, dot, order, read, subgroup = packing
    unit_columns, unit_bytes = encoding.unit
    step_bytes = STEP // unit_columns * unit_bytes
    subgroups = STEP // subgroup
    arrange = shuffler(order)
    begin, add, end = integer_dot(dot)

    @helper
    def arrange_activations(activations: int, columns: int, target: int, stride: int) -> None:
        groups = int_scratch(4)
        zero_group = int_scratch(8)
        zero = repeat_int(0)
        write_i32(address_of(zero_group, 0), zero)
        for step in range(ceil_div(columns, STEP)):
            scales = splat(0.0)
            for index in range(3, -1, -1):
                group = 4 * step + index
                is_real = group * GROUP < columns
                groups[index] = (
                    activations + 4 * padded(columns) + group * GROUP_BYTES if is_real else address_of(zero_group, 0)
                )
                scales = keep_first(repeat_f32(groups[index] + GROUP_SCALE_AT), 4 * (index + 1), scales)
            low = read_halves(groups[0], groups[1])
            high = read_halves(groups[2], groups[3])
            eights = repeat_byte(8)
            first, second = arrange(low, high, 0), arrange(low, high, 1)
            sums = _end_sum(_add_to_sum(_add_to_sum(_begin_sum(zero), eights, first), eights, second), zero)
            write_i32(target + step * stride + _FIRST_CODES, first)
            write_i32(target + step * stride + _SECOND_CODES, second)
            write_i32(target + step * stride + _OFFSETS, subtract(zero, sums))
            write_f32(target + step * stride + _SCALES, LANES, scales)

    @helper
    def add_step(
        totals: list[Floats], codes: int, scales: int, scale_offsets: int, arranged: int, tokens: int, row: int
    ) -> None:
        first = read(codes, 0)
        second = read(codes, 1)
        scale = splat(0.0)
        for index in range(subgroups - 1, -1, -1):
            one = repeat_f32(scales + ints_at(scale_offsets, subgroups)[index])
            scale = keep_first(one, (index + 1) * LANES // subgroups, scale)
        for token in range(tokens):
            x, total = arranged + token * _ARRANGED_BYTES, token * BLOCK_ROWS + row
            sums = add(begin(read_i32(x + _OFFSETS)), first, read_i32(x + _FIRST_CODES))
            int_sums = to_floats(end(add(sums, second, read_i32(x + _SECOND_CODES)), read_i32(x + _OFFSETS)))
            totals[total] = fma(int_sums, scale * read_f32(x + _SCALES, LANES), totals[total])

    @helper
    def multiply_block(
        descriptor: Ints1D,
        base: int,
        first: int,
        scale_offsets: Ints1D,
        arranged: int,
        tokens: int,
        out: int,
        out_stride: int,
    ) -> None:
        totals = float_registers()
        codes = int_scratch(BLOCK_ROWS)
        scales = int_scratch(BLOCK_ROWS)
        rows = descriptor[ROWS]
        columns = descriptor[COLUMNS]
        tails = address_of(int_scratch(_TAIL_WORDS), 0)
        row_bytes = ceil_div(columns, unit_columns) * unit_bytes
        steps = ceil_div(columns, STEP)
        scale_bytes = scale_offsets[steps * subgroups - 1] + 4
        for row in range(BLOCK_ROWS):
            codes[row] = base + descriptor[ADDRESS] + min(first + row, rows - 1) * row_bytes
            scales[row] = base + descriptor[SCALES] + min(first + row, rows - 1) * scale_bytes
            for token in range(tokens):
                totals[token * BLOCK_ROWS + row] = splat(0.0)
        ahead = codes[0] + BLOCK_ROWS * row_bytes
        for step in range(steps):
            done = step * step_bytes
            if done + step_bytes > row_bytes:  # a whole step might read past the matrix
                for row in range(BLOCK_ROWS):
                    codes[row] = copy_bytes(codes[row] + done, tails + row * STEP, row_bytes - done) - done
            for line in range(0, BLOCK_ROWS * step_bytes, 64):
                prefetch(ahead + BLOCK_ROWS * done + line)
            prefetch(scales[0] + BLOCK_ROWS * (scale_bytes + scale_offsets[step * subgroups]))
            x = arranged + step * tokens * _ARRANGED_BYTES
            for row in range(BLOCK_ROWS):
                add_step(
                    totals, codes[row] + done, scales[row], address_of(scale_offsets, step * subgroups), x, tokens, row
                )
        for token in range(tokens):
            results = floats_at(out + token * out_stride, BLOCK_ROWS)
            for row in range(BLOCK_ROWS):
                results[row] = lane_sum(totals[token * BLOCK_ROWS + row]) if first + row < rows else 0

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        arranged = address_of(int_scratch(_ARRANGED_WORDS), 0)
        scale_offsets = int_scratch(_SUBGROUPS)
        _find_scales(descriptor, subgroup, scale_offsets)
        token = 0
        while token < tokens:
            count = min(BLOCK_TOKENS, tokens - token)
            for index in range(count):
                source = ints_at(inputs, tokens)[token + index]
                arrange_activations(
                    source, descriptor[COLUMNS], arranged + index * _ARRANGED_BYTES, count * _ARRANGED_BYTES
                )
            for row in range(0, PANEL, BLOCK_ROWS):
                first = panel * PANEL + row
                target = out + token * out_stride + 4 * row
                # Each count has a loop of its own, in which it is a constant.
                if count == BLOCK_TOKENS:
                    multiply_block(descriptor, base, first, scale_offsets, arranged, BLOCK_TOKENS, target, out_stride)
                elif count == 3:
                    multiply_block(descriptor, base, first, scale_offsets, arranged, 3, target, out_stride)
                elif count == 2:
                    multiply_block(descriptor, base, first, scale_offsets, arranged, 2, target, out_stride)
                else:
                    multiply_block(descriptor, base, first, scale_offsets, arranged, 1, target, out_stride)
            token += count

    routine(product, f"{encoding.kernels}_")


def _define_row(packing: Packing) -> None:
    encoding, dot, order, read, _ = packing
    unit_columns, unit_bytes = encoding.unit
    step_bytes = STEP // unit_columns * unit_bytes
    bias = 8 if dot == "unsigned" else 0
    restore = shuffler([order.index(column) for column in range(STEP)])

    def row(matrix: int, index: int, out: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        tail = address_of(int_scratch(16), 0)
        plain = address_of(int_scratch(16), 0)
        columns, group = descriptor[COLUMNS], descriptor[SCALE_COLUMNS]
        row_bytes = ceil_div(columns, unit_columns) * unit_bytes
        scale = descriptor[SCALES] + 4 * index * ceil_div(columns, group)
        group_end = group
        for start in range(0, columns, STEP):
            done = start // STEP * step_bytes
            codes = descriptor[ADDRESS] + index * row_bytes + done
            prefetch(codes + 8 * row_bytes)
            if done + step_bytes > row_bytes:
                codes = copy_bytes(codes, tail, row_bytes - done)
            for half in range(2):
                write_i32(plain + 64 * half, restore(read(codes, 0), read(codes, 1), half))
            for column in range(start, min(start + STEP, columns), LANES):
                if column >= group_end:
                    scale, group_end = scale + 4, group_end + group
                values = to_floats(subtract(read_i8(plain + column - start), repeat_int(bias))) * repeat_f32(scale)
                write_f32(out + 4 * column, LANES, keep_first(values, columns - column, splat(0.0)))

    routine(row, f"{encoding.kernels}_")
