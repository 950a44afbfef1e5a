"""A mean that is weighted by a softmax, and takes its members one by one. The CPU's `pooling.py` describes it."""

from colibri_kernels.cuda.native.instructions import fma, multiply, subtract, where_less
from colibri_kernels.cuda.native.language import FloatQuad, device
from colibri_kernels.cuda.native.maths import exp, maximum

Mean = tuple[float, float, float]  # the highest gate, the sum of exponentials, and the weighted total


@device
def reweigh(highest: float, exp_sum: float, gate: float) -> FloatQuad:
    new_highest = where_less(0.0, exp_sum, maximum(highest, gate), gate)
    old, new = exp(subtract(highest, new_highest)), exp(subtract(gate, new_highest))
    return new_highest, fma(exp_sum, old, new), old, new


@device
def pool(mean: Mean, gate: float, value: float) -> Mean:
    highest, exp_sum, old, new = reweigh(mean[0], mean[1], gate)
    return highest, exp_sum, fma(mean[2], old, multiply(value, new))
