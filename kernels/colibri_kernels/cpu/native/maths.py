"""Arithmetic that several kernels share."""

from colibri_kernels.common import layout
from colibri_kernels.common.constants import EXP_CEILING, EXP_FLOOR, LN2_HIGH, LN2_LOW, LOG2_E, SMALLEST_AMAX
from colibri_kernels.common.layout import (
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    KV_BLOCK,
    LANES,
    Floats1D,
)
from colibri_kernels.cpu.native.language import Floats, helper
from colibri_kernels.cpu.native.memory import address_of, i32s_at, ints_at, load
from colibri_kernels.cpu.native.simd import (
    absolute,
    fma,
    integer_sum,
    lane_max,
    maximum,
    power_of_two,
    round_to_int,
    splat,
    to_floats,
    where_less,
    write_f32,
    write_i8,
)

padded, ceil_div = helper(layout.padded), helper(layout.ceil_div)


@helper
def row_at(table: int, position: int, offset: int, row_bytes: int) -> int:
    """The address of a position's row, in a part of each KV block that has one for each position."""
    block = position // KV_BLOCK
    return ints_at(table, block + 1)[block] + offset + position % KV_BLOCK * row_bytes


@helper
def exp(x: Floats) -> Floats:
    """Exactly 0 below the floor, which keeps slow subnormals out of the sums that follow."""
    clamped = where_less(x, splat(EXP_CEILING), maximum(x, splat(EXP_FLOOR)), splat(EXP_CEILING))
    exponent = round_to_int(clamped * splat(LOG2_E))
    whole = to_floats(exponent)
    rest = fma(whole, splat(-LN2_LOW), fma(whole, splat(-LN2_HIGH), clamped))
    series = fma(splat(1 / 720), rest, splat(1 / 120))
    series = fma(fma(fma(series, rest, splat(1 / 24)), rest, splat(1 / 6)), rest, splat(1 / 2))
    series = fma(fma(series, rest, splat(1.0)), rest, splat(1.0))
    return where_less(x, splat(EXP_FLOOR), splat(0.0), series * power_of_two(exponent))


@helper
def sigmoid(x: Floats) -> Floats:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@helper
def gated(gate: Floats, up: Floats, linear: float, cubic: float) -> Floats:
    """Both SiLU and GELU are the gate times a sigmoid of `linear * gate + cubic * gate ** 3`."""
    slope = fma(splat(cubic) * gate, gate, splat(linear))
    return gate / (splat(1.0) + exp(splat(0.0) - gate * slope)) * up


@helper
def clamped_gated(gate: Floats, up: Floats, linear: float, cubic: float, limit: float, up_offset: float) -> Floats:
    gate = where_less(splat(limit), gate, splat(limit), gate)
    up = where_less(splat(limit), up, splat(limit), where_less(up, splat(-limit), splat(-limit), up))
    return gated(gate, up + splat(up_offset), linear, cubic)


@helper
def quantize_group(row: Floats1D, columns: int, group: int) -> None:
    """Quantise one group of a row of activations, from its float32 values."""
    low, high = load(row, group * GROUP), load(row, group * GROUP + LANES)
    amax = maximum(splat(lane_max(maximum(absolute(low), absolute(high)))), splat(SMALLEST_AMAX))
    reciprocal = splat(127.0) / amax
    low_codes = round_to_int(low * reciprocal)
    high_codes = round_to_int(high * reciprocal)
    target = address_of(row, padded(columns)) + group * GROUP_BYTES
    write_i8(target, LANES, low_codes)
    write_i8(target + LANES, LANES, high_codes)
    write_f32(target + GROUP_SCALE_AT, 1, amax / splat(127.0))
    half = -8 * integer_sum(low_codes)
    i32s_at(target + GROUP_HALF_OFFSET_AT, 1)[0] = half
    i32s_at(target + GROUP_OFFSET_AT, 1)[0] = half - 8 * integer_sum(high_codes)


@helper
def quantize_row(row: Floats1D, columns: int) -> None:
    for group in range(ceil_div(columns, GROUP)):
        quantize_group(row, columns, group)
