"""A softmax over any number of positions, taken in spans of a fixed length that are merged in order.

Each query has a row of `SPAN` scores, a row of `MAX_HEAD_DIM` results, and `STATE` values of state.

A batch of few tokens has too few queries to keep many threads busy. Its spans are then computed apart and `set_aside`,
and `merge_spans` does what would have been done on the way.
"""

from colibri_kernels.common.layout import LANES, MAX_HEAD_DIM, SPAN, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import exp, padded
from colibri_kernels.cpu.native.memory import at, float_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, keep_first, lane, lane_max, lane_sum, larger, splat, write_f32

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
    start, peaks, masses = row * SPAN, splat(NO_SCORE), splat(0.0)
    for index in range(0, length, LANES):
        peaks = larger(peaks, keep_first(load(scores, start + index), visible - index, peaks))
    peak = splat(lane_max(peaks))
    for index in range(0, length, LANES):
        weights = keep_first(exp(load(scores, start + index) - peak), visible - index, splat(0.0))
        store(scores, start + index, weights)
        masses = masses + weights
    _weigh(states, row, peak, splat(lane_sum(masses)))


@helper
def _weigh(states: Floats1D, row: int, peak: Floats, mass: Floats) -> None:
    state = STATE * row
    before = splat(states[state + _PEAK])
    highest = larger(before, peak)
    old, new = exp(before - highest), exp(peak - highest)
    states[state + _MASS] = lane(fma(splat(states[state + _MASS]), old, mass * new), 0)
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


@helper
def set_aside(results: Floats1D, states: Floats1D, row: int, dim: int, partial: Floats1D) -> None:
    """After one span alone."""
    for column in range(0, padded(dim), LANES):
        store(partial, column, load(results, row * MAX_HEAD_DIM + column))
    partial[padded(dim)], partial[padded(dim) + 1] = states[STATE * row + _PEAK], states[STATE * row + _MASS]


@kernel
def merge_spans(
    start: int,
    stop: int,
    partials: Floats2D,
    heads: int,
    dim: int,
    positions: Ints1D,
    window: int,
    most: int,
    stride: int,
    out: Floats2D,
) -> None:
    """A piece is a query, which sees `most` positions at most. A token's results lie `stride` apart."""
    results, states, queries = float_scratch(MAX_HEAD_DIM), float_scratch(STATE), len(positions) * heads
    for query in range(start, stop):
        length = min(most, positions[query // heads] + 1)
        begin(results, states, 0, dim)
        for span in range(max(0, length - window) // SPAN, (length - 1) // SPAN + 1):
            partial = partials[span * queries + query]
            _weigh(states, 0, splat(partial[padded(dim)]), splat(partial[padded(dim) + 1]))
            for column in range(0, padded(dim), LANES):
                merge(results, states, 0, column, load(partial, column))
        finish(results, states, 0, dim, at(out[query // heads], query % heads * stride))
