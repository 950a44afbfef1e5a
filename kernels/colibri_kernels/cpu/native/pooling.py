"""A mean that is weighted by a softmax, and takes its members one by one. Each lane is a mean of its own."""

from colibri_kernels.cpu.native.language import Floats, helper
from colibri_kernels.cpu.native.maths import exp
from colibri_kernels.cpu.native.simd import fma, maximum, splat, where_less


@helper
def reweigh(highest: Floats, exp_sum: Floats, gate: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """The highest gate and the sum of exponentials with one more member, and the weights of the old total and of it.

    A mean with no member is all zeros.
    """
    new_highest = where_less(splat(0.0), exp_sum, maximum(highest, gate), gate)
    old, new = exp(highest - new_highest), exp(gate - new_highest)
    return new_highest, fma(exp_sum, old, new), old, new


@helper
def pool(highest: Floats, exp_sum: Floats, total: Floats, gate: Floats, value: Floats) -> tuple[Floats, Floats, Floats]:
    """The same three with one more member. The mean is `total / exp_sum`."""
    highest, exp_sum, old, new = reweigh(highest, exp_sum, gate)
    return highest, exp_sum, fma(total, old, value * new)
