"""What both kinds of attention do once they have a split's scores: the softmax, the weighted values, and the merge.

A block of threads attends for `ATTENTION_QUERIES` queries, its rows. It takes all their splits in order. Or else, in a
small batch, it takes the split `block_z` alone and leaves a partial result, and `merge_splits` merges those in order.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from colibri_kernels.common.constants import NO_SCORE
from colibri_kernels.common.layout import KV_SPLIT, LANES
from colibri_kernels.cuda.abi import ATTENTION_QUERIES, ATTENTION_THREADS, WARP
from colibri_kernels.cuda.native.instructions import ONE, ZERO, add, div_mod, divide, fma, multiply, subtract
from colibri_kernels.cuda.native.kv import KVEncoding
from colibri_kernels.cuda.native.language import FloatQuad, Floats, IntPair, Longs, device, kernel
from colibri_kernels.cuda.native.maths import (
    ceil_div,
    exp,
    lane,
    lane_max,
    lane_sum,
    maximum,
    padded,
    write_activation,
)
from colibri_kernels.cuda.native.memory import (
    at,
    block_x,
    block_y,
    block_z,
    float_registers,
    floats_at,
    read_float_quad,
    shared_floats,
    shared_longs,
    thread,
)
from colibri_kernels.cuda.tuning import LOADS_IN_FLIGHT

_MAX, _EXP_SUM, _OLD_WEIGHT, _NEW_WEIGHT, _STATE = range(5)
_SCORES = KV_SPLIT * ATTENTION_QUERIES
_STATES = _STATE * ATTENTION_QUERIES


class Rows(NamedTuple):
    """A block's shared memory."""

    window_starts: Longs  # the first position that each row sees. It may be negative
    lengths: Longs  # how many positions each row has, or 0 if it is unused
    targets: Longs  # the address of each row's result
    scores: Floats  # [position in the split, row]
    values: Longs  # the address of each position's values. Past the last position it is the last one's
    states: Floats


@device
def new_rows() -> Rows:
    starts = shared_longs(ATTENTION_QUERIES)
    lengths = shared_longs(ATTENTION_QUERIES)
    targets = shared_longs(ATTENTION_QUERIES)
    return Rows(starts, lengths, targets, shared_floats(_SCORES), shared_longs(KV_SPLIT), shared_floats(_STATES))


@device
def begin_row(rows: Rows, row: int, length: int, target: int) -> None:
    rows.window_starts[row] = 0
    rows.lengths[row] = length
    rows.targets[row] = target
    rows.states[row * _STATE + _MAX] = NO_SCORE
    rows.states[row * _STATE + _EXP_SUM] = ZERO


@device
def begin_at_sink(rows: Rows, row: int, sink: float) -> None:
    """After `begin_row`. A sink is one more score, which has no value."""
    rows.states[row * _STATE + _MAX] = sink
    rows.states[row * _STATE + _EXP_SUM] = ONE


@device
def partial_at(partials: int, split: int, queries: int, query: int, dim: int) -> int:
    return partials + 4 * (split * queries + query) * (padded(dim) + LANES)


@device
def splits_of_block(earliest: int, longest: int, partials: int) -> IntPair:
    """The range of splits that this block takes, if its rows see the positions from `earliest` to `longest`."""
    first = div_mod(earliest, KV_SPLIT)[0]
    stop = ceil_div(longest, KV_SPLIT)
    if partials:
        return max(first, block_z()), min(stop, block_z() + 1)
    return first, stop


@device
def _rescale(old_max: float, old_sum: float, split_max: float, split_sum: float) -> FloatQuad:
    """The running maximum and sum with one more split, and the factors by which the old and new results are merged."""
    new_max = maximum(old_max, split_max)
    old = exp(subtract(old_max, new_max))
    new = exp(subtract(split_max, new_max))
    return new_max, fma(old_sum, old, multiply(split_sum, new)), old, new


@device
def _softmax(rows: Rows, start: int) -> None:
    """Turn scores into weights. A half warp takes each row."""
    row = div_mod(thread(), LANES)[0]
    end = min(KV_SPLIT, rows.lengths[row] - start)
    begin = rows.window_starts[row] - start
    split_max = add(NO_SCORE, ZERO)
    for index in range(lane(), end, LANES):
        if index >= begin:
            split_max = maximum(split_max, rows.scores[index * ATTENTION_QUERIES + row])
    split_max = lane_max(split_max)
    total = ZERO
    for index in range(lane(), KV_SPLIT, LANES):
        place = index * ATTENTION_QUERIES + row
        weight = exp(subtract(rows.scores[place], split_max)) if begin <= index < end else ZERO
        rows.scores[place] = weight
        total = add(total, weight)
    total = lane_sum(total)
    if lane() == 0:
        state = at(rows.states, row * _STATE)
        merged = _rescale(state[_MAX], state[_EXP_SUM], split_max, total)
        state[_MAX], state[_EXP_SUM], state[_OLD_WEIGHT], state[_NEW_WEIGHT] = merged


@device
def _merge(rows: Rows, row: int, column: int, dim: int, total: float, is_first: bool, is_final: bool) -> None:
    """The running result lies where the final one will."""
    if rows.lengths[row] and column < dim:
        state = at(rows.states, row * _STATE)
        result = floats_at(rows.targets[row])
        merged = fma(ZERO if is_first else result[column], state[_OLD_WEIGHT], multiply(total, state[_NEW_WEIGHT]))
        result[column] = divide(merged, state[_EXP_SUM]) if is_final else merged


def define_add_split(encoding: KVEncoding) -> Callable[[Rows, int, IntPair, int, int, int], None]:
    read_pair = encoding.read_pair

    @device
    def add_split(rows: Rows, split: int, splits: IntPair, count: int, dim: int, partials: int) -> None:
        """Finish a split of `count` positions, whose scores and values the threads have just written."""
        cuda.syncthreads()
        _softmax(rows, split * KV_SPLIT)
        cuda.syncthreads()
        is_first = split == splits[0]
        is_final = split == splits[1] - 1 and not partials
        sums = float_registers(8)
        for item in range(thread(), padded(dim) * ATTENTION_QUERIES >> 3, ATTENTION_THREADS):
            # A thread takes two columns of four rows.
            quad, pair = div_mod(item, padded(dim) >> 1)
            for index in range(8):
                sums[index] = ZERO
            for first in range(0, count if rows.lengths[4 * quad] else 0, LOADS_IN_FLIGHT):
                for step in range(LOADS_IN_FLIGHT):
                    a, b = read_pair(rows.values[first + step], 2 * pair)
                    weights = read_float_quad(rows.scores, (first + step) * ATTENTION_QUERIES + 4 * quad)
                    sums[0], sums[1] = fma(weights[0], a, sums[0]), fma(weights[0], b, sums[1])
                    sums[2], sums[3] = fma(weights[1], a, sums[2]), fma(weights[1], b, sums[3])
                    sums[4], sums[5] = fma(weights[2], a, sums[4]), fma(weights[2], b, sums[5])
                    sums[6], sums[7] = fma(weights[3], a, sums[6]), fma(weights[3], b, sums[7])
            for index in range(8):
                _merge(rows, 4 * quad + (index >> 1), 2 * pair + (index & 1), dim, sums[index], is_first, is_final)
        if partials and thread() < ATTENTION_QUERIES and rows.lengths[thread()]:
            partial = at(floats_at(rows.targets[thread()]), padded(dim))
            partial[0] = rows.states[thread() * _STATE + _MAX]
            partial[1] = rows.states[thread() * _STATE + _EXP_SUM]
        cuda.syncthreads()

    return add_split


@device
def add_scores(sums: Floats, queries: Floats, column: int, key: float) -> None:
    """One more column of one key, for all rows. `queries` is [column, row]."""
    for quad in range(ATTENTION_QUERIES // 4):
        values = read_float_quad(queries, column * ATTENTION_QUERIES + 4 * quad)
        sums[4 * quad] = fma(values[0], key, sums[4 * quad])
        sums[4 * quad + 1] = fma(values[1], key, sums[4 * quad + 1])
        sums[4 * quad + 2] = fma(values[2], key, sums[4 * quad + 2])
        sums[4 * quad + 3] = fma(values[3], key, sums[4 * quad + 3])


@kernel
def merge_splits(
    partials: int,
    queries: int,
    heads: int,
    dim: int,
    positions: Longs,
    window: int,
    max_positions: int,
    sinks: int,
    sinks_width: int,
    out: Floats,
    out_width: int,
    row_heads: int,
) -> None:
    """`out` gets rows of activations, each of `row_heads` queries. A warp takes one group of the row `block_x`."""
    column = block_y() * WARP + thread()
    head, index = div_mod(column, dim)
    value = ZERO
    if head < row_heads:
        query = block_x() * row_heads + head
        token, own_head = div_mod(query, heads)
        length = min(max_positions, positions[token] + 1)
        running_max = add(NO_SCORE, ZERO)
        exp_sum = ZERO
        if sinks:
            running_max, exp_sum = floats_at(sinks)[token * sinks_width + own_head], ONE
        for split in range(div_mod(max(0, length - window), KV_SPLIT)[0], ceil_div(length, KV_SPLIT)):
            partial = floats_at(partial_at(partials, split, queries, query, dim))
            merged = _rescale(running_max, exp_sum, partial[padded(dim)], partial[padded(dim) + 1])
            running_max, exp_sum, old, new = merged
            value = fma(value, old, multiply(partial[index], new))
        value = divide(value, exp_sum)
    write_activation(at(out, block_x() * out_width), row_heads * dim, column, value)
