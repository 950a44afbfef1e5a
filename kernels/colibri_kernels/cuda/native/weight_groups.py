"""The product of one weight group (32 columns of one row) with one group of activations, for each encoding.

Each function returns two pairs of factors, which the caller adds to the row's total by `fma`; tiles use only the first
pair. Only that sum has a fixed order, so any thread may run these. `x` holds quantised activations as 32-bit words, and
`at` is where the group starts in it.
"""

from typing import Any

from colibri_kernels.common.layout import GROUP_HALF_OFFSET_AT, GROUP_OFFSET_AT, GROUP_SCALE_AT, PANEL
from colibri_kernels.cuda.native.intrinsics import (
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
from colibri_kernels.quant.encodings import ENCODINGS, INT4_TILE_BYTES, INT8_TILE_BYTES, SCALE_BYTES

Factors = tuple[float, float, float, float]

NIBBLES = 0x0F0F0F0F
_SCALE = GROUP_SCALE_AT // 4
_OFFSET = GROUP_OFFSET_AT // 4
_HALF_OFFSET = GROUP_HALF_OFFSET_AT // 4
_, _Q4_K_BYTES = ENCODINGS["gguf-q4_k-v1"].unit
_, _Q6_K_BYTES = ENCODINGS["gguf-q6_k-v1"].unit


@device
def _tile_factors(int_sum: int, scales: int, row: int, x: Any, at: int) -> Factors:
    scale = multiply(from_half(read_u16(scales + 2 * (row % PANEL))), as_float(x[at + _SCALE]))
    return to_float(int_sum), scale, scale, scale


@device
def int4_tiles(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    tile = codes + (row // PANEL * groups + group) * INT4_TILE_BYTES
    int_sum = x[at + _OFFSET]
    for pair in range(4):
        both = read_word(tile + 128 * pair + 4 * (row % PANEL))
        int_sum = dot4(both >> 4 & NIBBLES, x[at + 2 * pair + 1], dot4(both & NIBBLES, x[at + 2 * pair], int_sum))
    return _tile_factors(int_sum, tile + INT4_TILE_BYTES - SCALE_BYTES, row, x, at)


@device
def int8_tiles(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    tile = codes + (row // PANEL * groups + group) * INT8_TILE_BYTES
    int_sum = 0
    for step in range(8):
        int_sum = dot4(read_word(tile + 128 * step + 4 * (row % PANEL)), x[at + step], int_sum)
    return _tile_factors(int_sum, tile + INT8_TILE_BYTES - SCALE_BYTES, row, x, at)


@device
def _dot_nibbles(words: Quad, shift: int, x: Any, at: int, int_sum: int) -> int:
    int_sum = dot4(words[1] >> shift & NIBBLES, x[at + 1], dot4(words[0] >> shift & NIBBLES, x[at], int_sum))
    return dot4(words[3] >> shift & NIBBLES, x[at + 3], dot4(words[2] >> shift & NIBBLES, x[at + 2], int_sum))


@device
def q4_k(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    block = codes + (row * groups + group) // 8 * _Q4_K_BYTES
    sub_block = group % 8
    factors, scales, minimums, extras = read_words(block)
    scale = scales >> sub_block % 4 * 8
    minimum = minimums >> sub_block % 4 * 8
    extra = extras >> sub_block % 4 * 8
    if sub_block >= 4:
        scale = extra & 15 | scale >> 2 & 48
        minimum = extra >> 4 & 15 | minimum >> 2 & 48
    nibbles, shift = block + 16 + sub_block // 2 * 32, sub_block % 2 * 4
    int_sum = _dot_nibbles(
        read_words(nibbles), shift, x, at, _dot_nibbles(read_words(nibbles + 16), shift, x, at + 4, 0)
    )
    x_scale = as_float(x[at + _SCALE])
    eighth = multiply(from_half(factors >> 16), 0.125)  # the offset is -8 times a sum
    return (
        to_float(int_sum),
        multiply(multiply(from_half(factors), to_float(scale & 63)), x_scale),
        multiply(eighth, to_float(minimum & 63)),
        multiply(to_float(x[at + _OFFSET]), x_scale),
    )


@device
def _dot_six_bits(lows: int, highs: int, sub_block: int, x: Any, at: int, int_sum: int) -> int:
    """Every other block starts halfway through a word, so each four codes are picked from two aligned words."""
    picks = 0x3210 + (lows & 2) * 0x1111
    lows = lows & -4
    highs = highs & -4
    low, high = read_word(lows), read_word(highs)
    for step in range(4):
        next_low = read_word(lows + 4 * step + 4)
        next_high = read_word(highs + 4 * step + 4)
        nibbles = pick_bytes(low, next_low, picks) >> sub_block // 2 % 2 * 4 & NIBBLES
        tops = pick_bytes(high, next_high, picks) >> sub_block % 4 * 2 & 0x03030303
        int_sum = dot4(nibbles | tops << 4, x[at + step], int_sum)
        low = next_low
        high = next_high
    return int_sum


@device
def q6_k(codes: int, groups: int, row: int, group: int, x: Any, at: int) -> Factors:
    block = codes + (row * groups + group) // 8 * _Q6_K_BYTES
    sub_block = group % 8
    lows = block + sub_block // 4 * 64 + sub_block % 2 * 32
    highs = block + 128 + sub_block // 4 * 32
    # A code is 32 too large, which four times the offset takes back.
    first = _dot_six_bits(lows, highs, sub_block, x, at, 4 * x[at + _HALF_OFFSET])
    second = _dot_six_bits(lows + 16, highs + 16, sub_block, x, at + 4, 4 * (x[at + _OFFSET] - x[at + _HALF_OFFSET]))
    factor = from_half(read_u16(block + 208))
    x_scale = as_float(x[at + _SCALE])
    return (
        to_float(first),
        multiply(multiply(factor, to_float(read_i8(block + 192 + 2 * sub_block))), x_scale),
        to_float(second),
        multiply(multiply(factor, to_float(read_i8(block + 193 + 2 * sub_block))), x_scale),
    )
