"""An online softmax, as in flash attention, taken in splits of a fixed length that are merged in order.

Each query has a row of `KV_SPLIT` scores, a row of `MAX_HEAD_DIM` results, and `STATE` values: its running maximum, its
sum of exponentials, and the two factors by which the latest split is merged.

A batch of few tokens has too few queries to keep many threads busy. Its splits are then computed in parallel (split-KV)
and kept by `save_partial`. `merge_splits` merges them in the same order, so the bits are the same.
"""

from colibri_kernels.common.constants import NO_SCORE
from colibri_kernels.common.layout import KV_SPLIT, LANES, MAX_HEAD_DIM, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import exp, padded
from colibri_kernels.cpu.native.memory import address_of, float_scratch, load, store
from colibri_kernels.cpu.native.simd import fma, keep_first, lane, lane_max, lane_sum, maximum, splat, write_f32

_MAX, _EXP_SUM, _OLD_WEIGHT, _NEW_WEIGHT, STATE = range(5)


@helper
def begin(results: Floats1D, states: Floats1D, row: int, dim: int) -> None:
    states[STATE * row + _MAX], states[STATE * row + _EXP_SUM] = NO_SCORE, 0.0
    for column in range(0, padded(dim), LANES):
        store(results, row * MAX_HEAD_DIM + column, splat(0.0))


@helper
def begin_at_sink(states: Floats1D, row: int, sink: float) -> None:
    """After `begin`. A sink is one more score, which has no value."""
    states[STATE * row + _MAX], states[STATE * row + _EXP_SUM] = sink, 1.0


@helper
def softmax_split(scores: Floats1D, states: Floats1D, row: int, visible: int, length: int) -> None:
    """Turn one query's scores for a split into weights, and work out how the split merges with those before it."""
    start = row * KV_SPLIT
    maxima = splat(NO_SCORE)
    exp_sums = splat(0.0)
    for index in range(0, length, LANES):
        maxima = maximum(maxima, keep_first(load(scores, start + index), visible - index, maxima))
    split_max = splat(lane_max(maxima))
    for index in range(0, length, LANES):
        weights = keep_first(exp(load(scores, start + index) - split_max), visible - index, splat(0.0))
        store(scores, start + index, weights)
        exp_sums = exp_sums + weights
    _rescale(states, row, split_max, splat(lane_sum(exp_sums)))


@helper
def _rescale(states: Floats1D, row: int, split_max: Floats, exp_sum: Floats) -> None:
    """Fold a split's maximum and sum into the running ones, and note the factors that `merge` will use."""
    state = STATE * row
    old_max = splat(states[state + _MAX])
    new_max = maximum(old_max, split_max)
    old, new = exp(old_max - new_max), exp(split_max - new_max)
    states[state + _EXP_SUM] = lane(fma(splat(states[state + _EXP_SUM]), old, exp_sum * new), 0)
    states[state + _MAX] = lane(new_max, 0)
    states[state + _OLD_WEIGHT], states[state + _NEW_WEIGHT] = lane(old, 0), lane(new, 0)


@helper
def merge(results: Floats1D, states: Floats1D, row: int, column: int, sums: Floats) -> None:
    old = splat(states[STATE * row + _OLD_WEIGHT])
    new = splat(states[STATE * row + _NEW_WEIGHT])
    target = row * MAX_HEAD_DIM + column
    store(results, target, fma(load(results, target), old, sums * new))


@helper
def finish(results: Floats1D, states: Floats1D, row: int, dim: int, out: int) -> None:
    for column in range(0, dim, LANES):
        result = load(results, row * MAX_HEAD_DIM + column) / splat(states[STATE * row + _EXP_SUM])
        write_f32(out + 4 * column, dim - column, result)


@helper
def save_partial(results: Floats1D, states: Floats1D, row: int, dim: int, partial: Floats1D) -> None:
    """Keep the result of a single split, for `merge_splits`."""
    for column in range(0, padded(dim), LANES):
        store(partial, column, load(results, row * MAX_HEAD_DIM + column))
    partial[padded(dim)], partial[padded(dim) + 1] = states[STATE * row + _MAX], states[STATE * row + _EXP_SUM]


@kernel
def merge_splits(
    start: int,
    stop: int,
    partials: Floats2D,
    heads: int,
    dim: int,
    positions: Ints1D,
    window: int,
    max_positions: int,
    sinks: Floats2D,
    stride: int,
    out: Floats2D,
) -> None:
    """A work item is a query, which sees at most `max_positions`. A token's results lie `stride` apart."""
    results = float_scratch(MAX_HEAD_DIM)
    states = float_scratch(STATE)
    queries = len(positions) * heads
    for query in range(start, stop):
        length = min(max_positions, positions[query // heads] + 1)
        begin(results, states, 0, dim)
        if len(sinks):
            begin_at_sink(states, 0, sinks[query // heads % len(sinks), query % heads])
        for split in range(max(0, length - window) // KV_SPLIT, (length - 1) // KV_SPLIT + 1):
            partial = partials[split * queries + query]
            _rescale(states, 0, splat(partial[padded(dim)]), splat(partial[padded(dim) + 1]))
            for column in range(0, padded(dim), LANES):
                merge(results, states, 0, column, load(partial, column))
        finish(results, states, 0, dim, address_of(out[query // heads], query % heads * stride))
