"""Causal grouped-query attention. `block_y` is the KV head, and `block_x` counts its queries, token by token."""

from numba import cuda

from colibri_kernels.common.layout import KV_BLOCK, KV_SPLIT, LANES, MAX_HEAD_DIM
from colibri_kernels.cuda.abi import ATTENTION_QUERIES, ATTENTION_THREADS
from colibri_kernels.cuda.native.instructions import ZERO, add, div_mod, fma, multiply
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate
from colibri_kernels.cuda.native.language import Floats, Longs, device, kernel
from colibri_kernels.cuda.native.maths import padded, read_or_zero
from colibri_kernels.cuda.native.memory import (
    at,
    block_x,
    block_y,
    block_z,
    float_registers,
    floats_at,
    shared_floats,
    shared_longs,
    thread,
)
from colibri_kernels.cuda.native.softmax import (
    Rows,
    add_scores,
    begin_at_sink,
    begin_row,
    define_add_split,
    new_rows,
    partial_at,
    splits_of_block,
)
from colibri_kernels.cuda.tuning import LOADS_IN_FLIGHT

_QUERY_VALUES = MAX_HEAD_DIM * ATTENTION_QUERIES
_SUMS = 2 * ATTENTION_QUERIES


@device
def _add_relative_bias(rows: Rows, states: Longs, start: int, table: Floats, table_rows: int, table_width: int) -> None:
    """A thread takes the two positions that it has scored. `states` has the address of each row's relative state."""
    for each in range(_SUMS):
        second, row = div_mod(each, ATTENTION_QUERIES)
        index = 2 * thread() + second
        column = table_width - LANES - rows.lengths[row] + start + index
        if column >= LANES and start + index < rows.lengths[row]:
            bias = ZERO
            for number in range(table_rows):
                bias = fma(floats_at(states[row])[number], table[number * table_width + column], bias)
            rows.scores[index * ATTENTION_QUERIES + row] = add(rows.scores[index * ATTENTION_QUERIES + row], bias)


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, _, read_pair, _ = encoding
    add_split = define_add_split(encoding)

    @device
    def score(
        rows: Rows, queries: Floats, table: int, offset: int, start: int, count: int, dim: int, scale: float
    ) -> None:
        """A thread takes two neighbouring positions of the split that begins at `start`."""
        index = 2 * thread()
        for each in range(index, index + 2):
            block, slot = locate(table, start + min(each, count - 1))
            rows.values[each] = block + offset + (dim * KV_BLOCK + slot * padded(dim)) * element_bytes
        if index < count:
            block, slot = locate(table, start + index)
            sums = float_registers(_SUMS)
            for each in range(_SUMS):
                sums[each] = ZERO
            for first in range(0, dim, LOADS_IN_FLIGHT):
                for step in range(LOADS_IN_FLIGHT):  # past `dim`, the queries are 0
                    a, b = read_pair(block + offset, min(first + step, dim - 1) * KV_BLOCK + slot)
                    add_scores(sums, queries, first + step, a)
                    add_scores(at(sums, ATTENTION_QUERIES), queries, first + step, b)
            for each in range(_SUMS):
                rows.scores[index * ATTENTION_QUERIES + each] = multiply(sums[each], scale)

    def attend(
        qkv: Floats,
        width: int,
        tokens: int,
        heads: int,
        group: int,
        dim: int,
        tables: Longs,
        positions: Longs,
        layer_offset: int,
        last_positions: Longs,
        window: int,
        scale: float,
        sinks: int,
        sinks_width: int,
        relative_states: int,
        states_width: int,
        relative_table: Floats,
        table_rows: int,
        table_width: int,
        partials: int,
        out: int,
        out_width: int,
    ) -> None:
        """`group` query heads share a KV head. `out` gets only float32 values, and none if `partials` isn't 0."""
        queries = shared_floats(_QUERY_VALUES)
        states = shared_longs(ATTENTION_QUERIES)
        rows = new_rows()
        offset = layer_offset + block_y() * (dim + padded(dim)) * KV_BLOCK * element_bytes
        first = block_x() * ATTENTION_QUERIES
        end = min(first + ATTENTION_QUERIES, tokens * group)
        while first < end:
            # Take the next queries that belong to one sequence.
            first_token = div_mod(first, group)[0]
            table = tables[first_token]
            stop = first + 1
            while stop < end and tables[div_mod(stop, group)[0]] == table:
                stop += 1
            longest = last_positions[div_mod(stop - 1, group)[0]] + 1
            splits = splits_of_block(max(0, positions[first_token] + 1 - window), longest, partials)
            if splits[0] < splits[1]:
                column, row = div_mod(thread(), ATTENTION_QUERIES)
                token, member = div_mod(min(first + row, stop - 1), group)
                head = block_y() * group + member
                for index in range(column, padded(dim), ATTENTION_THREADS // ATTENTION_QUERIES):
                    value = read_or_zero(at(qkv, token * width + head * dim), index, dim)
                    queries[index * ATTENTION_QUERIES + row] = value
                if column == 0:
                    target = out + 4 * (token * out_width + head * dim)
                    if partials:
                        target = partial_at(partials, block_z(), tokens * heads, token * heads + head, dim)
                    begin_row(rows, row, last_positions[token] + 1 if first + row < stop else 0, target)
                    rows.window_starts[row] = positions[token] + 1 - window
                    if sinks and not partials:
                        begin_at_sink(rows, row, floats_at(sinks)[token * sinks_width + head])
                    states[row] = relative_states + 4 * (token * states_width + head * table_rows)
                cuda.syncthreads()
            for split in range(splits[0], splits[1]):
                count = min(KV_SPLIT, longest - split * KV_SPLIT)
                score(rows, queries, table, offset, split * KV_SPLIT, count, dim, scale)
                if relative_states:
                    _add_relative_bias(rows, states, split * KV_SPLIT, relative_table, table_rows, table_width)
                add_split(rows, split, splits, count, dim, partials)
            first = stop

    kernel(attend, f"{name}_attend")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
