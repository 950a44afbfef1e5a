"""Choosing the positions that a token attends to: every position gets a key, and a radix select keeps the best.

`block_x` counts tokens from `first_token`, since a long prompt's keys don't all fit at once. A token that has no more
than `size` positions attends to all of them, and is skipped.
"""

from numba import cuda

from colibri_kernels.common.layout import KV_BLOCK
from colibri_kernels.cuda.abi import SELECT_THREADS
from colibri_kernels.cuda.native.instructions import ZERO, div_mod, fma
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate
from colibri_kernels.cuda.native.language import Floats, IntPair, Longs, Words, device, kernel
from colibri_kernels.cuda.native.maths import ceil_div, maximum, order_key
from colibri_kernels.cuda.native.memory import at, block_x, block_y, float_registers, increment, shared_words, thread
from colibri_kernels.cuda.tuning import ROW_THREADS

_HEADS = 8  # that share each read of a key
_SIGN = 1 << 31


def _define(encoding: KVEncoding) -> None:
    read = encoding.read

    def score_positions(
        queries: Floats,
        queries_width: int,
        weights: Floats,
        weights_width: int,
        heads: int,
        dim: int,
        tables: Longs,
        positions: Longs,
        layer_offset: int,
        size: int,
        first_token: int,
        keys: Words,
        capacity: int,
    ) -> None:
        token = first_token + block_x()
        position = block_y() * ROW_THREADS + thread()
        if positions[token] < size or position > positions[token]:
            return
        block, slot = locate(tables[token], position)
        query = at(queries, token * queries_width)
        sums = float_registers(_HEADS)
        total = ZERO
        for first in range(0, heads, _HEADS):
            for index in range(_HEADS):
                sums[index] = ZERO
            for column in range(dim):
                key = read(block + layer_offset, column * KV_BLOCK + slot)
                for index in range(_HEADS):
                    sums[index] = fma(query[min(first + index, heads - 1) * dim + column], key, sums[index])
            for index in range(_HEADS):
                if first + index < heads:
                    total = fma(weights[token * weights_width + first + index], maximum(sums[index], ZERO), total)
        keys[block_x() * capacity + position] = order_key(total)

    kernel(score_positions, f"{encoding.name}_score_positions")


for _encoding in KV_ENCODINGS:
    _define(_encoding)


@device
def _threshold(keys: Words, count: int, size: int) -> IntPair:
    """The least of the `size` best keys, found byte by byte, and how many of those equal it."""
    histogram = shared_words(SELECT_THREADS)
    prefix = 0
    wanted = size
    for shift in range(24, -8, -8):
        histogram[thread()] = 0
        cuda.syncthreads()
        for position in range(thread(), count, SELECT_THREADS):
            key = keys[position] + _SIGN
            if key >> shift + 8 == prefix:
                increment(histogram, key >> shift & 255)
        cuda.syncthreads()
        byte = 255
        while byte > 0 and histogram[byte] < wanted:
            wanted -= histogram[byte]
            byte -= 1
        prefix = prefix << 8 | byte
        cuda.syncthreads()
    return prefix - _SIGN, wanted


@kernel
def select_positions(
    all_keys: Words, capacity: int, positions: Longs, limit: int, group: int, first_token: int, selected: Longs
) -> None:
    """List the positions of the best groups in order, then those of the unfinished one. Of equals, the lowest win."""
    better_counts = shared_words(SELECT_THREADS)
    equal_counts = shared_words(SELECT_THREADS)
    token = first_token + block_x()
    count = div_mod(positions[token] + 1, group)[0]
    size = div_mod(limit, group)[0]
    if count <= size:
        return
    listed = at(selected, token * limit)
    if thread() < group - 1:
        listed[size * group + thread()] = count * group + thread()
    keys = at(all_keys, block_x() * capacity)
    threshold, equals_kept = _threshold(keys, count, size)
    # Each thread takes a range of positions, and must know how many are kept before it.
    start = thread() * ceil_div(count, SELECT_THREADS)
    stop = min(count, start + ceil_div(count, SELECT_THREADS))
    better = equal = 0
    for position in range(start, stop):
        better += keys[position] > threshold
        equal += keys[position] == threshold
    better_counts[thread()] = better
    equal_counts[thread()] = equal
    cuda.syncthreads()
    better = equal = 0
    for other in range(thread()):
        better += better_counts[other]
        equal += equal_counts[other]
    for position in range(start, stop):
        if keys[position] > threshold or (keys[position] == threshold and equal < equals_kept):
            for member in range(group):
                listed[(better + min(equal, equals_kept)) * group + member] = position * group + member
        better += keys[position] > threshold
        equal += keys[position] == threshold
