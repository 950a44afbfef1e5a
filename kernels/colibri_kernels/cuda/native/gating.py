"""From gates and ups to quantised activations, as `maths.py` does it on the CPU."""

import numpy as np
from numba import cuda

from colibri_kernels.common.constants import EXP_CEILING, EXP_FLOOR, LN2_HIGH, LN2_LOW, LOG2_E, SMALLEST_AMAX
from colibri_kernels.common.layout import (
    GROUP,
    GROUP_BYTES,
    GROUP_HALF_OFFSET_AT,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    LANES,
)
from colibri_kernels.cuda.native.intrinsics import (
    absolute,
    add,
    as_float,
    device,
    divide,
    fma,
    multiply,
    read_f32,
    round_to_int,
    subtract,
    to_float,
    where_less,
    write_byte,
    write_f32,
    write_word,
)


@device
def _maximum(a: float, b: float) -> float:
    return where_less(b, a, a, b)


@device
def _exp(x: float) -> float:
    clamped = where_less(x, EXP_CEILING, _maximum(x, EXP_FLOOR), EXP_CEILING)
    exponent = round_to_int(multiply(clamped, LOG2_E))
    whole = to_float(exponent)
    rest = fma(whole, -LN2_LOW, fma(whole, -LN2_HIGH, clamped))
    series = fma(fma(fma(fma(1 / 720, rest, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 1 / 2)
    series = fma(fma(series, rest, 1.0), rest, 1.0)
    return where_less(x, EXP_FLOOR, 0.0, multiply(series, as_float(exponent + 127 << 23)))


def activate(products: int, linear: float, cubic: float, hidden: int) -> None:
    """Blocks run over descriptors and groups, with a thread for each value."""
    values = cuda.shared.array(GROUP, np.float32)
    codes = cuda.shared.array(GROUP, np.int32)
    lane = cuda.threadIdx.x
    descriptor = cuda.blockIdx.x
    group = cuda.blockIdx.y
    groups = cuda.gridDim.y
    gate_at = products + 4 * ((2 * descriptor * groups + group) * GROUP + lane)
    gate, up = read_f32(gate_at), read_f32(gate_at + 4 * groups * GROUP)
    slope = fma(multiply(cubic, gate), gate, linear)
    value = multiply(divide(gate, add(1.0, _exp(subtract(0.0, multiply(gate, slope))))), up)
    values[lane] = absolute(value)
    cuda.syncthreads()
    amax = _maximum(values[0], SMALLEST_AMAX)
    for other in range(1, GROUP):
        amax = _maximum(values[other], amax)
    target = hidden + (descriptor * groups + group) * GROUP_BYTES
    code = round_to_int(multiply(value, divide(127.0, amax)))
    codes[lane] = code
    write_byte(target + lane, code)
    cuda.syncthreads()
    if lane == 0:
        low = high = 0
        for other in range(LANES):
            low, high = low + int(codes[other]), high + int(codes[LANES + other])
        write_f32(target + GROUP_SCALE_AT, divide(amax, 127.0))
        write_word(target + GROUP_HALF_OFFSET_AT, -8 * low)
        write_word(target + GROUP_OFFSET_AT, -8 * (low + high))
