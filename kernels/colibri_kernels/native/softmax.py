"""A softmax over any number of positions, taken in spans of a fixed length that are merged in order.

Each query has a row of `SPAN` scores, a row of `MAX_HEAD_DIM` results, and `STATE` values of state.
"""

from colibri_kernels.layout import LANES, MAX_HEAD_DIM, Floats1D
from colibri_kernels.native.language import Floats, helper
from colibri_kernels.native.maths import exp, padded
from colibri_kernels.native.memory import load, store
from colibri_kernels.native.simd import fma, keep_first, lane, lane_max, lane_sum, larger, splat, write_f32

SPAN = 256
NO_SCORE = -3e38
_PEAK, _MASS, _OLD_WEIGHT, _NEW_WEIGHT, STATE = range(5)


@helper
def begin(results: Floats1D, states: Floats1D, row: int, dim: int) -> None:
    states[STATE * row + _PEAK], states[STATE * row + _MASS] = NO_SCORE, 0.0
    for column in range(0, padded(dim), LANES):
        store(results, row * MAX_HEAD_DIM + column, splat(0.0))


@helper
def soften(scores: Floats1D, states: Floats1D, row: int, visible: int, length: int) -> None:
    """Turn one query's scores for a span into weights, and work out how the span merges with those before it."""
    start, state = row * SPAN, STATE * row
    peaks, masses = splat(NO_SCORE), splat(0.0)
    for index in range(0, length, LANES):
        peaks = larger(peaks, keep_first(load(scores, start + index), visible - index, peaks))
    peak = splat(lane_max(peaks))
    for index in range(0, length, LANES):
        weights = keep_first(exp(load(scores, start + index) - peak), visible - index, splat(0.0))
        store(scores, start + index, weights)
        masses = masses + weights
    before = splat(states[state + _PEAK])
    highest = larger(before, peak)
    old, new = exp(before - highest), exp(peak - highest)
    states[state + _MASS] = lane(fma(splat(states[state + _MASS]), old, splat(lane_sum(masses)) * new), 0)
    states[state + _PEAK] = lane(highest, 0)
    states[state + _OLD_WEIGHT], states[state + _NEW_WEIGHT] = lane(old, 0), lane(new, 0)


@helper
def merge(results: Floats1D, states: Floats1D, row: int, column: int, sums: Floats) -> None:
    old, new = splat(states[STATE * row + _OLD_WEIGHT]), splat(states[STATE * row + _NEW_WEIGHT])
    target = row * MAX_HEAD_DIM + column
    store(results, target, fma(load(results, target), old, sums * new))


@helper
def finish(results: Floats1D, states: Floats1D, row: int, dim: int, out: int) -> None:
    for column in range(0, dim, LANES):
        result = load(results, row * MAX_HEAD_DIM + column) / splat(states[STATE * row + _MASS])
        write_f32(out + 4 * column, dim - column, result)
