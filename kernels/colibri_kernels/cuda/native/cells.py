"""One row meets one group of activations. Each encoding gives the factors that the row's total then takes by `fma`.

That is all the work that has no order, so any thread may do it. `x` is a stretch of quantised activations, as words,
and `at` is where the group starts in it. A cell returns two pairs of factors; tiles use only the first.
"""

from typing import Any

from colibri_kernels.common.layout import GROUP_HALF_OFFSET_AT, GROUP_OFFSET_AT, GROUP_SCALE_AT, PANEL
from colibri_kernels.cuda.native.words import (
    Quad,
    as_float,
    device,
    dot4,
    from_half,
    multiply,
    pick_bytes,
    read_i8,
    read_u16,
    read_word,
    read_words,
    to_float,
)
from colibri_kernels.quant.blocks import BLOCKS
from colibri_kernels.quant.encodings import INT4_TILE_BYTES, INT8_TILE_BYTES, SCALE_BYTES

Factors = tuple[float, float, float, float]

NIBBLES = 0x0F0F0F0F
_SCALE, _OFFSET, _HALF_OFFSET = GROUP_SCALE_AT // 4, GROUP_OFFSET_AT // 4, GROUP_HALF_OFFSET_AT // 4
_Q4_K_BYTES, _Q6_K_BYTES = BLOCKS["q4_k"].nbytes, BLOCKS["q6_k"].nbytes


@device
def _tile_factors(exact: int, scales: int, row: int, x: Any, at: int) -> Factors:
    scale = multiply(from_half(read_u16(scales + 2 * (row % PANEL))), as_float(x[at + _SCALE]))
    return to_float(exact), scale, scale, scale


@device
def int4_tiles(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    tile, exact = codes + (row // PANEL * groups + group) * INT4_TILE_BYTES, x[at + _OFFSET]
    for pair in range(4):
        both = read_word(tile + 128 * pair + 4 * (row % PANEL))
        exact = dot4(both >> 4 & NIBBLES, x[at + 2 * pair + 1], dot4(both & NIBBLES, x[at + 2 * pair], exact))
    return _tile_factors(exact, tile + INT4_TILE_BYTES - SCALE_BYTES, row, x, at)


@device
def int8_tiles(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    tile, exact = codes + (row // PANEL * groups + group) * INT8_TILE_BYTES, 0
    for step in range(8):
        exact = dot4(read_word(tile + 128 * step + 4 * (row % PANEL)), x[at + step], exact)
    return _tile_factors(exact, tile + INT8_TILE_BYTES - SCALE_BYTES, row, x, at)


@device
def _dot_nibbles(words: Quad, shift: int, x: Any, at: int, exact: int) -> int:
    exact = dot4(words[1] >> shift & NIBBLES, x[at + 1], dot4(words[0] >> shift & NIBBLES, x[at], exact))
    return dot4(words[3] >> shift & NIBBLES, x[at + 3], dot4(words[2] >> shift & NIBBLES, x[at + 2], exact))


@device
def q4_k(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    block, run = codes + (row * groups + group) // 8 * _Q4_K_BYTES, group % 8
    factors, scales, minimums, extras = read_words(block)
    scale, minimum, extra = scales >> run % 4 * 8, minimums >> run % 4 * 8, extras >> run % 4 * 8
    if run >= 4:
        scale, minimum = extra & 15 | scale >> 2 & 48, extra >> 4 & 15 | minimum >> 2 & 48
    nibbles, shift = block + 16 + run // 2 * 32, run % 2 * 4
    exact = _dot_nibbles(read_words(nibbles), shift, x, at, _dot_nibbles(read_words(nibbles + 16), shift, x, at + 4, 0))
    x_scale, eighth = (
        as_float(x[at + _SCALE]),
        multiply(from_half(factors >> 16), 0.125),
    )  # the offset is -8 times a sum
    return (
        to_float(exact),
        multiply(multiply(from_half(factors), to_float(scale & 63)), x_scale),
        multiply(eighth, to_float(minimum & 63)),
        multiply(to_float(x[at + _OFFSET]), x_scale),
    )


@device
def _dot_six_bits(lows: int, highs: int, run: int, x: Any, at: int, exact: int) -> int:
    """Every other block starts halfway through a word, so each four codes are picked from two aligned words."""
    picks, lows, highs = 0x3210 + (lows & 2) * 0x1111, lows & -4, highs & -4
    low, high = read_word(lows), read_word(highs)
    for step in range(4):
        next_low, next_high = read_word(lows + 4 * step + 4), read_word(highs + 4 * step + 4)
        nibbles = pick_bytes(low, next_low, picks) >> run // 2 % 2 * 4 & NIBBLES
        tops = pick_bytes(high, next_high, picks) >> run % 4 * 2 & 0x03030303
        exact, low, high = dot4(nibbles | tops << 4, x[at + step], exact), next_low, next_high
    return exact


@device
def q6_k(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    block, run = codes + (row * groups + group) // 8 * _Q6_K_BYTES, group % 8
    lows, highs = block + run // 4 * 64 + run % 2 * 32, block + 128 + run // 4 * 32
    # A code is 32 too large, which four times the offset takes back.
    first = _dot_six_bits(lows, highs, run, x, at, 4 * x[at + _HALF_OFFSET])
    second = _dot_six_bits(lows + 16, highs + 16, run, x, at + 4, 4 * (x[at + _OFFSET] - x[at + _HALF_OFFSET]))
    factor, x_scale = from_half(read_u16(block + 208)), as_float(x[at + _SCALE])
    return (
        to_float(first),
        multiply(multiply(factor, to_float(read_i8(block + 192 + 2 * run))), x_scale),
        to_float(second),
        multiply(multiply(factor, to_float(read_i8(block + 193 + 2 * run))), x_scale),
    )
