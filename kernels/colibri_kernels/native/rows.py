"""Kernels that work on one token's row at a time. A piece is a token."""

import math

import numpy as np

from colibri_kernels.layout import LANES, Floats1D, Floats2D, Ints1D
from colibri_kernels.native.language import kernel
from colibri_kernels.native.maths import quantize_row
from colibri_kernels.native.memory import at, invoke, load, store
from colibri_kernels.native.simd import fma, lane_sum, read_f32, splat, square_root, write_f32


@kernel
def embed(
    start: int, stop: int, read_row: int, table: int, columns: int, token_ids: Ints1D, scale: float, out: Floats2D
) -> None:
    for token in range(start, stop):
        invoke(read_row, (table, columns, token_ids[token], at(out, token)))
        row = out[token]
        for column in range(0, columns, LANES):
            store(row, column, load(row, column) * splat(scale))


@kernel
def rms_norm(start: int, stop: int, x: Floats2D, picks: Ints1D, weight: Floats1D, eps: float, out: Floats2D) -> None:
    columns = len(weight)
    for token in range(start, stop):
        source, target = x[picks[token]], out[token]
        squares = splat(0.0)
        for column in range(0, columns, LANES):
            squares = fma(load(source, column), load(source, column), squares)
        inverse = splat(1.0) / square_root(splat(lane_sum(squares)) / splat(columns) + splat(eps))
        for column in range(0, columns, LANES):
            store(target, column, load(source, column) * inverse * read_f32(at(weight, column), columns - column))
        quantize_row(target, columns)


@kernel
def norm_slices(start: int, stop: int, x: Floats2D, first: int, slices: int, weight: Floats1D, eps: float) -> None:
    """An RMS norm in place, of each of the slices that follow one another from column `first`."""
    width = len(weight)
    for token in range(start, stop):
        for number in range(slices):
            origin, squares = first + number * width, splat(0.0)
            for column in range(0, width, LANES):
                values = read_f32(at(x[token], origin + column), width - column)
                squares = fma(values, values, squares)
            inverse = splat(1.0) / square_root(splat(lane_sum(squares)) / splat(width) + splat(eps))
            for column in range(0, width, LANES):
                address, count = at(x[token], origin + column), width - column
                write_f32(address, count, read_f32(address, count) * inverse * read_f32(at(weight, column), count))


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
def rotations(start: int, stop: int, positions: Ints1D, frequencies: Floats1D, out: Floats2D) -> None:
    pairs = len(frequencies)
    for token in range(start, stop):
        for pair in range(pairs):
            # The angle is rounded to float32, as it was when the models were trained.
            angle = np.float64(np.float32(positions[token]) * frequencies[pair])
            out[token, pair], out[token, pairs + pair] = math.cos(angle), math.sin(angle)
