"""Causal grouped-query attention over a paged KV cache.

A work item is one KV head of one token, head by head. With split-KV, it is one KV head of all tokens, in at most one
split.

Keys lie with a position in each lane and values with a dimension in each lane, so every sum runs in plain order. The
softmax is taken over splits at fixed positions, which are merged in order. A query's result therefore has the same bits
whichever other queries are computed beside it.
"""

from collections.abc import Callable

from colibri_kernels.common.constants import NO_SCORE
from colibri_kernels.common.layout import KV_BLOCK, KV_SPLIT, LANES, MAX_HEAD_DIM, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.maths import ceil_div, padded
from colibri_kernels.cpu.native.memory import (
    address_of,
    float_scratch,
    floats_at,
    i16s_at,
    i32s_at,
    int_scratch,
    ints_at,
    load,
    store,
)
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    prefetch,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f16,
    write_f32,
)
from colibri_kernels.cpu.native.softmax import STATE, begin, begin_at_sink, finish, merge, save_partial, softmax_split

BLOCK_QUERIES = BACKEND.attention_queries  # that share each read of the cache
_WIDE_ROWS = BACKEND.attention_rows  # More than these have registers for only one vector each.
# A long sequence's keys and values don't fit in L2. So many queries finish one split before any starts the next.
_TILE_QUERIES = 48
_SCORES = BLOCK_QUERIES * KV_SPLIT
_RESULTS = _TILE_QUERIES * MAX_HEAD_DIM
_STATES = _TILE_QUERIES * STATE


@helper
def _rotate(head: int, rope_table: Floats1D) -> None:
    """RoPE in place, on as many dimensions as `rope_table` has. Dimension i pairs with dimension i + half."""
    half = len(rope_table) // 2
    for pair in range(0, half, LANES):
        first = head + 4 * pair
        second = head + 4 * (half + pair)
        count = half - pair
        cos = read_f32(address_of(rope_table, pair), count)
        sin = read_f32(address_of(rope_table, half + pair), count)
        a, b = read_f32(first, count), read_f32(second, count)
        write_f32(first, count, a * cos - b * sin)
        write_f32(second, count, b * cos + a * sin)


@helper
def _deinterleave(head: int, dim: int) -> None:
    """Reorder interleaved RoPE pairs into the two halves that `_rotate` takes."""
    values = floats_at(head, dim)
    seconds = float_scratch(MAX_HEAD_DIM)
    for pair in range(dim // 2):
        seconds[pair] = values[2 * pair + 1]
        values[pair] = values[2 * pair]
    for pair in range(dim // 2):
        values[dim // 2 + pair] = seconds[pair]


@helper
def _add_relative_bias(scores: Floats1D, first: int, count: int, distance: int, state: int, table: Floats2D) -> None:
    """To `count` scores of one query, from `first` on. The first one's key lies `distance` before the query."""
    origin = table.shape[1] - LANES - 1 - distance
    for index in range(max(0, -origin) // LANES * LANES, min(count, distance + 1), LANES):
        if origin + index > 0:
            bias = splat(0.0)
            for row in range(len(table)):
                bias = fma(repeat_f32(state + 4 * row), read_f32(address_of(table[row], origin + index), LANES), bias)
            store(scores, first + index, load(scores, first + index) + bias)


@helper
def _vectors_for(rows: int) -> int:
    """How many vectors of scores, or of a result, each of so many queries sums at once."""
    return 2 if rows <= _WIDE_ROWS else 1


@helper
def _splits_between(window_start: int, length: int, part: int, parts: int) -> tuple[int, int]:
    """The range of splits that hold these positions, or with `parts`, one part of that range."""
    first = max(0, window_start) // KV_SPLIT
    splits = ceil_div(length, KV_SPLIT) - first
    if parts:
        return first + part * splits // parts, first + (part + 1) * splits // parts
    return first, first + splits


def _define(
    prefix: str, element_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    """Export the kernels for one encoding of the KV cache."""
    vector_bytes = LANES * element_bytes
    elements_at = i16s_at if element_bytes == 2 else i32s_at

    @helper
    def head_bytes(dim: int) -> int:
        return (dim + padded(dim)) * KV_BLOCK * element_bytes

    def append(
        start: int,
        stop: int,
        qkv: Floats2D,
        rope_table: Floats2D,
        is_interleaved: int,
        heads: int,
        kv_heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
    ) -> None:
        group = heads // kv_heads
        rounded = address_of(float_scratch(MAX_HEAD_DIM), 0)
        for item in range(start, stop):
            token, head = item // kv_heads, item % kv_heads
            key = address_of(qkv[token], padded(heads * dim) + head * dim)
            value = key + 4 * padded(kv_heads * dim)
            for member in range(group + 1):
                rotated = address_of(qkv[token], (head * group + member) * dim) if member < group else key
                if is_interleaved:
                    _deinterleave(rotated, rope_table.shape[1])
                _rotate(rotated, rope_table[token])
            block = positions[token] // KV_BLOCK
            slot = positions[token] % KV_BLOCK
            keys = ints_at(tables[token], block + 1)[block] + layer_offset + head * head_bytes(dim)
            values = keys + (dim * KV_BLOCK + slot * padded(dim)) * element_bytes
            for index in range(0, padded(dim), LANES):
                write(rounded + index * element_bytes, LANES, read_f32(key + 4 * index, dim - index))
                write(values + index * element_bytes, LANES, read_f32(value + 4 * index, dim - index))
            for index in range(dim):
                elements_at(keys, dim * KV_BLOCK)[index * KV_BLOCK + slot] = elements_at(rounded, dim)[index]

    @helper
    def score(rows: int, queries: Ints1D, keys: int, dim: int, scale: float, scores: Floats1D, start: int) -> None:
        sums = float_registers()
        vectors = _vectors_for(rows)
        values_offset = dim * KV_BLOCK * element_bytes
        for first in range(0, KV_BLOCK, vectors * LANES):
            for index in range(vectors * rows):
                sums[index] = splat(0.0)
            for column in range(dim):
                line = keys + (column * KV_BLOCK + first) * element_bytes
                prefetch(line + values_offset)
                for index in range(vectors * rows):
                    key = read(line + index % vectors * vector_bytes, LANES)
                    sums[index] = fma(repeat_f32(queries[index // vectors] + 4 * column), key, sums[index])
            for index in range(vectors * rows):
                place = index // vectors * KV_SPLIT + start + first + index % vectors * LANES
                store(scores, place, sums[index] * splat(scale))

    @helper
    def add_values(
        sums: list[Floats], rows: int, weights: int, count: int, values: int, stride: int, ahead: int
    ) -> None:
        vectors = _vectors_for(rows)
        for slot in range(count):
            prefetch(ahead + slot * stride)
            for index in range(vectors * rows):
                value = read(values + slot * stride + index % vectors * vector_bytes, LANES)
                sums[index] = fma(repeat_f32(weights + 4 * (index // vectors * KV_SPLIT + slot)), value, sums[index])

    @helper
    def attend_split(
        rows: int,
        first: int,
        queries: Ints1D,
        window_starts: Ints1D,
        lengths: Ints1D,
        relative_states: Ints1D,
        relative_table: Floats2D,
        results: Floats1D,
        states: Floats1D,
        table: int,
        offset: int,
        dim: int,
        scale: float,
        split: int,
    ) -> None:
        """Merge the split that starts at position `split` into the results of `rows` queries, from query `first` on."""
        queries, relative_states = queries[first:], relative_states[first:]
        window_starts, lengths = window_starts[first:], lengths[first:]
        results, states = results[first * MAX_HEAD_DIM :], states[first * STATE :]
        earliest, longest = max(0, window_starts[0]), lengths[rows - 1]
        if split >= longest or split + KV_SPLIT <= earliest:
            return
        scores = float_scratch(_SCORES)
        sums = float_registers()
        vectors = _vectors_for(rows)
        stride = padded(dim) * element_bytes
        blocks = ints_at(table, ceil_div(longest, KV_BLOCK))
        skipped = max(0, earliest - earliest % KV_BLOCK - split)
        length = min(KV_SPLIT, longest - split)
        for start in range(skipped, length, KV_BLOCK):
            score(rows, queries, blocks[(split + start) // KV_BLOCK] + offset, dim, scale, scores, start)
        for row in range(rows):
            if len(relative_table):
                distance = lengths[row] - 1 - split - skipped
                own = row * KV_SPLIT + skipped
                _add_relative_bias(scores, own, length - skipped, distance, relative_states[row], relative_table)
            before_window = window_starts[row] - split
            for index in range(min(before_window, length)):
                scores[row * KV_SPLIT + index] = NO_SCORE
            softmax_split(scores, states, row, lengths[row] - split if before_window < length else 0, length)
        for column in range(0, dim, vectors * LANES):
            for index in range(vectors * rows):
                sums[index] = splat(0.0)
            for start in range(skipped, length, KV_BLOCK):
                block = (split + start) // KV_BLOCK
                within = offset + column * element_bytes
                values = blocks[block] + within + dim * KV_BLOCK * element_bytes
                next_keys = blocks[min(block + KV_SPLIT // KV_BLOCK, len(blocks) - 1)] + within
                add_values(
                    sums, rows, address_of(scores, start), min(KV_BLOCK, length - start), values, stride, next_keys
                )
            for index in range(vectors * rows):
                merge(results, states, index // vectors, column + index % vectors * LANES, sums[index])

    def attend(
        start: int,
        stop: int,
        qkv: Floats2D,
        heads: int,
        kv_heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
        last_positions: Ints1D,
        window: int,
        scale: float,
        all_sinks: Floats2D,
        relative_states: Floats2D,
        relative_table: Floats2D,
        partials: Floats2D,
        out: Floats2D,
    ) -> None:
        """`all_sinks` has no row, one for all tokens, or one for each."""
        queries = int_scratch(_TILE_QUERIES)
        own_relative_states = int_scratch(_TILE_QUERIES)
        window_starts = int_scratch(_TILE_QUERIES)
        lengths = int_scratch(_TILE_QUERIES)
        results = float_scratch(_RESULTS)
        states = float_scratch(_STATES)
        group = heads // kv_heads
        tokens = len(qkv)
        parts = len(partials) // (tokens * heads)
        size = tokens * group if parts else group  # queries in a work item
        first = start * size
        while first < stop * size:
            # Take the next queries that read the same head of the same sequence.
            unit = first // group // tokens
            table = tables[first // group % tokens]
            rows = 0
            head, part = unit // max(1, parts), unit % max(1, parts)
            for query in range(first, min(first + _TILE_QUERIES, stop * size, (unit + 1) * tokens * group)):
                token, number = query // group % tokens, head * group + query % group
                if tables[token] != table:
                    break
                queries[rows] = address_of(qkv[token], number * dim)
                window_starts[rows] = positions[token] + 1 - window
                lengths[rows] = last_positions[token] + 1
                own_relative_states[rows] = address_of(relative_states, token) + 4 * number * len(relative_table)
                begin(results, states, rows, dim)
                if len(all_sinks) and not parts:  # otherwise `merge_splits` adds it
                    begin_at_sink(states, rows, all_sinks[token % len(all_sinks), number])
                rows += 1

            tile = (queries, window_starts, lengths, own_relative_states, relative_table, results, states)
            cache = (table, layer_offset + head * head_bytes(dim), dim, scale)
            first_split, stop_split = _splits_between(window_starts[0], lengths[rows - 1], part, parts)
            for split in range(first_split * KV_SPLIT, stop_split * KV_SPLIT, KV_SPLIT):
                shared = (*tile, *cache, split)
                in_blocks = rows - rows % BLOCK_QUERIES
                for row in range(0, in_blocks, BLOCK_QUERIES):
                    attend_split(BLOCK_QUERIES, row, *shared)
                for row in range(in_blocks, rows - 1, 2):
                    attend_split(2, row, *shared)
                if rows % 2:
                    attend_split(1, rows - 1, *shared)

            for row in range(rows):
                token, number = (first + row) // group % tokens, head * group + (first + row) % group
                if not parts:
                    finish(results, states, row, dim, address_of(out[token], number * dim))
                elif first_split < stop_split:
                    save_partial(results, states, row, dim, partials[(first_split * tokens + token) * heads + number])
            first += rows

    kernel(append, prefix)
    kernel(attend, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
