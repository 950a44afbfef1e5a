"""Kernels that work on one token's row at a time. A work item is a token."""

import math

import numpy as np

from colibri_kernels.common.layout import COLUMNS, GROUP, LANES, Floats1D, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.linear import read_row
from colibri_kernels.cpu.native.maths import activated, gated, quantize_group, quantize_row, sigmoid, soft_capped
from colibri_kernels.cpu.native.memory import address_of, float_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, keep_first, lane_sum, read_f32, splat, square_root, write_f32

_GATHERED = 256  # A vector that is loaded right after its lanes were stored one by one would stall.


@kernel
def embed(start: int, stop: int, table: Ints1D, token_ids: Ints1D, scale: float, out: Floats2D) -> None:
    for token in range(start, stop):
        read_row(table, token_ids[token], address_of(out, token))
        row = out[token]
        for column in range(0, table[COLUMNS], LANES):
            store(row, column, load(row, column) * splat(scale))


@kernel
def rms_norm(
    start: int, stop: int, x: Floats2D, row_indices: Ints1D, weight: Floats1D, eps: float, out: Floats2D
) -> None:
    columns = len(weight)
    for token in range(start, stop):
        source, target = x[row_indices[token]], out[token]
        squares = splat(0.0)
        for column in range(0, columns, LANES):
            squares = fma(load(source, column), load(source, column), squares)
        reciprocal = splat(1.0) / square_root(splat(lane_sum(squares)) / splat(columns) + splat(eps))
        for column in range(0, columns, LANES):
            store(
                target,
                column,
                load(source, column) * reciprocal * read_f32(address_of(weight, column), columns - column),
            )
        quantize_row(target, columns)


@kernel
def norm_slices(start: int, stop: int, x: Floats2D, first: int, slices: int, weight: Floats1D, eps: float) -> None:
    """An RMS norm in place, of each of the slices that follow one another from column `first`."""
    width = len(weight)
    for token in range(start, stop):
        for number in range(slices):
            origin = first + number * width
            squares = splat(0.0)
            for column in range(0, width, LANES):
                values = read_f32(address_of(x[token], origin + column), width - column)
                squares = fma(values, values, squares)
            reciprocal = splat(1.0) / square_root(splat(lane_sum(squares)) / splat(width) + splat(eps))
            for column in range(0, width, LANES):
                address = address_of(x[token], origin + column)
                count = width - column
                write_f32(
                    address, count, read_f32(address, count) * reciprocal * read_f32(address_of(weight, column), count)
                )


@kernel
def layer_norm(start: int, stop: int, x: Floats2D, weight: Floats1D, bias: Floats1D, eps: float) -> None:
    """A layer norm, in place."""
    columns = len(weight)
    for token in range(start, stop):
        row = x[token]
        sums = splat(0.0)
        squares = splat(0.0)
        for column in range(0, columns, LANES):
            sums = sums + load(row, column)
        mean = splat(lane_sum(sums)) / splat(columns)
        for column in range(0, columns, LANES):
            store(row, column, keep_first(load(row, column) - mean, columns - column, splat(0.0)))
            squares = fma(load(row, column), load(row, column), squares)
        reciprocal = splat(1.0) / square_root(splat(lane_sum(squares)) / splat(columns) + splat(eps))
        for column in range(0, columns, LANES):
            gain = read_f32(address_of(weight, column), columns - column)
            shift = read_f32(address_of(bias, column), columns - column)
            store(row, column, fma(load(row, column) * reciprocal, gain, shift))


@kernel
def gate_rows(start: int, stop: int, both: Floats2D, columns: int, activation: Floats1D, out: Floats2D) -> None:
    """The gated activation (SwiGLU or GeGLU), from gate and up projections that lie side by side."""
    half = both.shape[1] // 2
    for token in range(start, stop):
        for column in range(0, half, LANES):
            gate, up = load(both[token], column), load(both[token], half + column)
            store(out[token], column, activated(gate, up, activation))
        for group in range(half // GROUP):
            quantize_group(out[token], columns, group)


@kernel
def apply_gate(start: int, stop: int, x: Floats2D, gates: Floats2D, columns: Ints1D, is_silu: int) -> None:
    gathered = float_scratch(_GATHERED)
    for token in range(start, stop):
        row = x[token]
        for first in range(0, len(columns), _GATHERED):
            count = min(_GATHERED, len(columns) - first)
            for index in range(count):
                gathered[index] = gates[token, np.uint64(columns[first + index])]
            for index in range(0, count, LANES):
                gate, values = load(gathered, index), load(row, first + index)
                values = gated(gate, values, 1.0, 0.0) if is_silu else sigmoid(gate) * values
                store(row, first + index, keep_first(values, count - index, splat(0.0)))
        quantize_row(row, len(columns))


@kernel
def gather_columns(start: int, stop: int, x: Floats2D, columns: Ints1D, out: Floats2D) -> None:
    for token in range(start, stop):
        source, target = x[token], out[token]
        for index in range(len(columns)):
            target[index] = source[np.uint64(columns[index])]  # unsigned, or Numba would check for a negative index


@kernel
def soft_cap(start: int, stop: int, x: Floats2D, cap: float) -> None:
    for token in range(start, stop):
        for column in range(0, x.shape[1], LANES):
            store(x[token], column, soft_capped(load(x[token], column), cap))


@kernel
def copy_columns(start: int, stop: int, x: Floats2D, columns: int, scale: float, out: Floats2D, first: int) -> None:
    for token in range(start, stop):
        for column in range(0, columns, LANES):
            write_f32(address_of(out[token], first + column), columns - column, load(x[token], column) * splat(scale))


@kernel
def clear(start: int, stop: int, x: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, x.shape[1], LANES):
            store(x[token], column, splat(0.0))


@kernel
def add_bias(start: int, stop: int, bias: Floats1D, x: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, len(bias), LANES):
            store(x[token], column, load(x[token], column) + load(bias, column))


@kernel
def quantize_rows(start: int, stop: int, activations: Floats2D, columns: int) -> None:
    for token in range(start, stop):
        quantize_row(activations[token], columns)


@kernel
def add_scaled(start: int, stop: int, x: Floats2D, scale: float, total: Floats2D) -> None:
    for token in range(start, stop):
        source, target = x[token], total[token]
        for column in range(0, len(target), LANES):
            store(target, column, fma(load(source, column), splat(scale), load(target, column)))


@kernel
def fill_rope_table(
    start: int,
    stop: int,
    positions: Ints2D,
    axes: Ints1D,
    shift: int,
    frequencies: Floats1D,
    gain: float,
    out: Floats2D,
) -> None:
    pairs = len(frequencies)
    for token in range(start, stop):
        for pair in range(pairs):
            # The angle is rounded to float32, as it was when the models were trained.
            angle = np.float64(np.float32(positions[token, np.uint64(axes[pair])] + shift) * frequencies[pair])
            cos, sin = np.float32(math.cos(angle)), np.float32(math.sin(angle))
            out[token, pair], out[token, pairs + pair] = cos * gain, sin * gain


@kernel
def rotate(
    start: int, stop: int, x: Floats2D, first: int, heads: int, stride: int, rope_table: Floats2D, is_interleaved: int
) -> None:
    """RoPE in place, from column `first` of each head. Pairs are neighbours, or lie half the rotary dim apart."""
    pairs = rope_table.shape[1] // 2
    step, gap = (2, 1) if is_interleaved else (1, pairs)
    for token in range(start, stop):
        for head in range(heads):
            for pair in range(pairs):
                index = first + head * stride + pair * step
                cos = rope_table[token, pair]
                sin = rope_table[token, pairs + pair]
                a, b = x[token, index], x[token, index + gap]
                x[token, index], x[token, index + gap] = a * cos - b * sin, b * cos + a * sin
