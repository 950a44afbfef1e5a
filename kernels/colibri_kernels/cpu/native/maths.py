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
def compressed_row_at(table: int, group: int, ratio: int, offset: int, row_bytes: int) -> int:
    """The address of a group's row, which lies in the block of its last position."""
    last = (group + 1) * ratio - 1
    block = last // KV_BLOCK
    return ints_at(table, block + 1)[block] + offset + last % KV_BLOCK // ratio * row_bytes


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
def softplus(x: Floats) -> Floats:
    """max(x, 0) + log(1 + y), for y = exp(-|x|). That logarithm is 2 * atanh(y / (2 + y)), whose series is short."""
    y = exp(splat(0.0) - absolute(x))
    ratio = y / (splat(2.0) + y)
    square = ratio * ratio
    series = fma(fma(fma(splat(2 / 15), square, splat(2 / 13)), square, splat(2 / 11)), square, splat(2 / 9))
    series = fma(fma(fma(series, square, splat(2 / 7)), square, splat(2 / 5)), square, splat(2 / 3))
    return fma(fma(series, square, splat(2.0)), ratio, maximum(x, splat(0.0)))


@helper
def soft_capped(x: Floats, cap: float) -> Floats:
    """cap * tanh(x / cap)"""
    return (splat(1.0) - splat(2.0) / (exp(x * (splat(2.0) / splat(cap))) + splat(1.0))) * splat(cap)


@helper
def gated(gate: Floats, up: Floats, linear: float, cubic: float) -> Floats:
    """Both SiLU and GELU are the gate times a sigmoid of `linear * gate + cubic * gate ** 3`."""
    slope = fma(splat(cubic) * gate, gate, splat(linear))
    return gate / (splat(1.0) + exp(splat(0.0) - gate * slope)) * up


@helper
def activated(gate: Floats, up: Floats, activation: Floats1D) -> Floats:
    """`activation` has the fields of an `Activation`."""
    linear, cubic, limit, up_offset = activation[0], activation[1], activation[2], activation[3]
    gate_cap, up_cap = activation[4], activation[5]
    if gate_cap:
        return soft_capped(gate, gate_cap) * sigmoid(gate) * soft_capped(up, up_cap)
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
