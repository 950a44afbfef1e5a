"""Arithmetic that several kernels share. A half warp stands for one of the CPU's vectors, a thread for each lane."""

from colibri_kernels.common.constants import EXP_CEILING, EXP_FLOOR, LN2_HIGH, LN2_LOW, LOG2_E, SMALLEST_AMAX
from colibri_kernels.common.layout import (
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    LANES,
)
from colibri_kernels.cuda.abi import WARP
from colibri_kernels.cuda.native.instructions import (
    ZERO,
    add,
    as_float,
    bits_of,
    div_mod,
    divide,
    exchange,
    fma,
    multiply,
    subtract,
    to_float,
    where_less,
)
from colibri_kernels.cuda.native.language import Floats, Words, device
from colibri_kernels.cuda.native.memory import as_bytes, as_words, at, thread

# A quantised group of activations, in 32-bit words.
GROUP_WORDS = GROUP_BYTES // 4
SCALE_WORD = GROUP_SCALE_AT // 4
OFFSET_WORD = GROUP_OFFSET_AT // 4
HALF_OFFSET_WORD = GROUP_HALF_OFFSET_AT // 4

# The floats around this one are whole numbers, and their bits count up with them. So an addition converts either way.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000

_PADDING_MASK = -GROUP


@device
def padded(count: int) -> int:
    return count + GROUP - 1 & _PADDING_MASK


@device
def ceil_div(count: int, size: int) -> int:
    return div_mod(count + size - 1, size)[0]


@device
def read_or_zero(x: Floats, index: int, count: int) -> float:
    """Without a branch, so that the loads of an unrolled loop start together."""
    value = x[min(index, count - 1)]
    return value if index < count else ZERO


@device
def maximum(a: float, b: float) -> float:
    return where_less(b, a, a, b)


@device
def round_to_int(x: float) -> int:
    return bits_of(add(x, ROUNDER)) - ROUNDER_BITS


@device
def order_key(x: float) -> int:
    """A signed 32-bit number that orders as `x` does. Unlike floats, any two keys compare."""
    bits = bits_of(x)
    return bits if bits >= 0 else bits ^ 0x7FFFFFFF


@device
def exp(x: float) -> float:
    clamped = where_less(x, EXP_CEILING, maximum(x, EXP_FLOOR), EXP_CEILING)
    exponent = round_to_int(multiply(clamped, LOG2_E))
    whole = to_float(exponent)
    rest = fma(whole, -LN2_LOW, fma(whole, -LN2_HIGH, clamped))
    series = fma(fma(fma(fma(1 / 720, rest, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 1 / 2)
    series = fma(fma(series, rest, 1.0), rest, 1.0)
    return where_less(x, EXP_FLOOR, 0.0, multiply(series, as_float(exponent + 127 << 23)))


@device
def sigmoid(x: float) -> float:
    return divide(1.0, add(1.0, exp(subtract(0.0, x))))


@device
def softplus(x: float) -> float:
    y = exp(subtract(0.0, maximum(x, subtract(0.0, x))))
    ratio = divide(y, add(2.0, y))
    square = multiply(ratio, ratio)
    series = fma(fma(fma(2 / 15, square, 2 / 13), square, 2 / 11), square, 2 / 9)
    series = fma(fma(fma(series, square, 2 / 7), square, 2 / 5), square, 2 / 3)
    return fma(fma(series, square, 2.0), ratio, maximum(x, ZERO))


@device
def soft_capped(x: float, cap: float) -> float:
    return multiply(subtract(1.0, divide(2.0, add(exp(multiply(x, divide(2.0, cap))), 1.0))), cap)


@device
def gated(gate: float, up: float, linear: float, cubic: float) -> float:
    slope = fma(multiply(cubic, gate), gate, linear)
    return multiply(divide(gate, add(1.0, exp(subtract(0.0, multiply(gate, slope))))), up)


@device
def activated(gate: float, up: float, activation: Floats) -> float:
    """`activation` has the fields of an `Activation`."""
    linear, cubic, limit, up_offset = activation[0], activation[1], activation[2], activation[3]
    gate_cap, up_cap = activation[4], activation[5]
    if bits_of(gate_cap):
        return multiply(multiply(soft_capped(gate, gate_cap), sigmoid(gate)), soft_capped(up, up_cap))
    least = subtract(0.0, limit)
    up = where_less(limit, up, limit, where_less(up, least, least, up))
    return gated(where_less(limit, gate, limit, gate), add(up, up_offset), linear, cubic)


@device
def lane_sum(x: float) -> float:
    """Every thread of a half warp gets the sum. The other half must call this too."""
    for step in range(4):
        x = add(x, as_float(exchange(bits_of(x), 8 >> step)))
    return x


@device
def lane_max(x: float) -> float:
    for step in range(4):
        x = maximum(x, as_float(exchange(bits_of(x), 8 >> step)))
    return x


@device
def quantised_groups(row: Floats, columns: int) -> Words:
    """The int8 part of a row of activations."""
    return as_words(at(row, padded(columns)))


@device
def write_activation(row: Floats, columns: int, column: int, value: float) -> None:
    """A warp writes one group of a row of activations, in both forms. Each thread brings one column."""
    group, place = div_mod(column, WARP)
    target = at(quantised_groups(row, columns), group * GROUP_WORDS)
    amax = lane_max(as_float(bits_of(value) & 0x7FFFFFFF))
    amax = maximum(maximum(amax, as_float(exchange(bits_of(amax), LANES))), SMALLEST_AMAX)
    code = round_to_int(multiply(value, divide(127.0, amax)))
    half_sum = code
    for step in range(4):
        half_sum += exchange(half_sum, 8 >> step)
    whole_sum = half_sum + exchange(half_sum, LANES)
    row[column] = value
    as_bytes(target)[place] = code
    if place == 0:
        target[SCALE_WORD] = bits_of(divide(amax, 127.0))
        target[HALF_OFFSET_WORD] = -8 * half_sum
        target[OFFSET_WORD] = -8 * whole_sum


@device
def lane() -> int:
    """This thread's place in its half warp."""
    return thread() & LANES - 1
