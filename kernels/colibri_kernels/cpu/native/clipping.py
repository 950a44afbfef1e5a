"""Limiting the length of each head's vector, and scaling it by its position. A work item is a token."""

import math

import numpy as np

from colibri_kernels.common.constants import CLIP_EPS
from colibri_kernels.common.layout import LANES, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.memory import address_of
from colibri_kernels.cpu.native.simd import fma, lane_sum, read_f32, splat, square_root, where_less, write_f32


@kernel
def fill_log_scales(start: int, stop: int, positions: Ints1D, floor: int, alpha: float, out: Floats2D) -> None:
    for token in range(start, stop):
        out[token, 0] = 1.0 + np.float64(alpha) * math.log(max(1.0, (positions[token] + 1) / floor))


@kernel
def clip_heads(start: int, stop: int, x: Floats2D, gains: Floats2D, limit: float, scales: Floats2D) -> None:
    heads, dim = gains.shape
    for token in range(start, stop):
        scale = splat(scales[token, 0]) if len(scales) else splat(1.0)
        for head in range(heads):
            values, own = address_of(x[token], head * dim), address_of(gains, head)
            squares = splat(0.0)
            for column in range(0, dim, LANES):
                gained = read_f32(values + 4 * column, dim - column) * read_f32(own + 4 * column, dim - column)
                squares = fma(gained, gained, squares)
            factor = splat(limit) / (square_root(splat(lane_sum(squares))) + splat(CLIP_EPS))
            factor = where_less(factor, splat(1.0), factor, splat(1.0))
            for column in range(0, dim, LANES):
                gained = read_f32(values + 4 * column, dim - column) * read_f32(own + 4 * column, dim - column)
                write_f32(values + 4 * column, dim - column, gained * factor * scale)
