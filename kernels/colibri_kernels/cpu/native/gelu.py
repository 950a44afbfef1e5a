"""The exact GELU, which BERT uses. The decoders' GELU is an approximation by tanh, and is in `maths.py`."""

import math

from colibri_kernels.common.layout import LANES, Floats2D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import exp, quantize_row
from colibri_kernels.cpu.native.memory import load, store
from colibri_kernels.cpu.native.simd import absolute, fma, maximum, splat

# Abramowitz and Stegun's formula 7.1.26 for erfc, as the tail of a normal distribution. It is within 1e-7.
_P = 0.3275911 / math.sqrt(2)
_A1, _A2, _A3, _A4, _A5 = (each / 2 for each in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))


@helper
def _gelu(x: Floats) -> Floats:
    size = absolute(x)
    t = splat(1.0) / fma(splat(_P), size, splat(1.0))
    series = fma(fma(splat(_A5), t, splat(_A4)), t, splat(_A3))
    series = fma(fma(series, t, splat(_A2)), t, splat(_A1))
    tail = series * t * exp(size * size * splat(-0.5))
    return maximum(x, splat(0.0)) - size * tail


@kernel
def gelu(start: int, stop: int, x: Floats2D, columns: int, out: Floats2D) -> None:
    for token in range(start, stop):
        for column in range(0, columns, LANES):
            store(out[token], column, _gelu(load(x[token], column)))
        quantize_row(out[token], columns)
