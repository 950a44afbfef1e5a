"""Causal grouped-query attention over a paged KV cache. A piece is one KV head of one token, head by head.

Keys lie with a position in each lane and values with a dimension in each lane, so every sum runs in plain order. The
softmax is taken over spans at fixed positions, which are merged in order. A query's result therefore has the same bits
whichever other queries are computed beside it.
"""

from collections.abc import Callable

from colibri_kernels.layout import KV_BLOCK, LANES, MAX_HEAD_DIM, Floats1D, Floats2D, Ints1D
from colibri_kernels.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.native.maths import exp, padded, pieces_of
from colibri_kernels.native.memory import at, float_scratch, int_scratch, ints_at, load, store
from colibri_kernels.native.simd import (
    float_registers,
    fma,
    keep_first,
    lane,
    lane_max,
    lane_sum,
    larger,
    prefetch,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f16,
    write_f32,
)

SPAN = 256
ROWS = BACKEND.attention_rows  # queries that share each read of the cache
_SCORES, _RESULTS, _STATES = ROWS * SPAN, ROWS * MAX_HEAD_DIM, ROWS * 4
_PEAK, _MASS, _OLD_WEIGHT, _NEW_WEIGHT = range(4)
_NO_SCORE = -3e38


@helper
def _rotate(head: int, turns: Floats1D) -> None:
    """RoPE in place. Dimension i pairs with dimension i + half."""
    half = len(turns) // 2
    for pair in range(0, half, LANES):
        first, second, count = head + 4 * pair, head + 4 * (half + pair), half - pair
        cos, sin = read_f32(at(turns, pair), count), read_f32(at(turns, half + pair), count)
        a, b = read_f32(first, count), read_f32(second, count)
        write_f32(first, count, a * cos - b * sin)
        write_f32(second, count, b * cos + a * sin)


@helper
def _soften(scores: Floats1D, start: int, visible: int, length: int, state: Floats1D, state_at: int) -> None:
    """Turn one query's scores for a span into weights, and work out how the span merges with those before it."""
    peaks, masses = splat(_NO_SCORE), splat(0.0)
    for index in range(0, length, LANES):
        peaks = larger(peaks, keep_first(load(scores, start + index), visible - index, peaks))
    peak = splat(lane_max(peaks))
    for index in range(0, length, LANES):
        weights = keep_first(exp(load(scores, start + index) - peak), visible - index, splat(0.0))
        store(scores, start + index, weights)
        masses = masses + weights
    before = splat(state[state_at + _PEAK])
    highest = larger(before, peak)
    old, new = exp(before - highest), exp(peak - highest)
    state[state_at + _MASS] = lane(fma(splat(state[state_at + _MASS]), old, splat(lane_sum(masses)) * new), 0)
    state[state_at + _PEAK] = lane(highest, 0)
    state[state_at + _OLD_WEIGHT], state[state_at + _NEW_WEIGHT] = lane(old, 0), lane(new, 0)


def _define(
    prefix: str, item_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    vector_bytes = LANES * item_bytes

    @helper
    def head_bytes(dim: int) -> int:
        return (dim + padded(dim)) * KV_BLOCK * item_bytes

    def append(
        start: int,
        stop: int,
        qkv: Floats2D,
        turns: Floats2D,
        heads: int,
        kv_heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
    ) -> None:
        group = heads // kv_heads
        for piece in range(start, stop):
            head, token = piece // len(qkv), piece % len(qkv)
            key = at(qkv[token], padded(heads * dim) + head * dim)
            value = key + 4 * padded(kv_heads * dim)
            for member in range(group + 1):
                _rotate(at(qkv[token], (head * group + member) * dim) if member < group else key, turns[token])
            block, slot = positions[token] // KV_BLOCK, positions[token] % KV_BLOCK
            keys = ints_at(tables[token], block + 1)[block] + layer_offset + head * head_bytes(dim)
            values = keys + (dim * KV_BLOCK + slot * padded(dim)) * item_bytes
            for index in range(dim):
                write(keys + (index * KV_BLOCK + slot) * item_bytes, 1, repeat_f32(key + 4 * index))
            for index in range(0, padded(dim), LANES):
                write(values + index * item_bytes, LANES, read_f32(value + 4 * index, dim - index))

    @helper
    def score(rows: int, queries: Ints1D, keys: int, dim: int, scale: float, scores: Floats1D, start: int) -> None:
        sums, values_offset = float_registers(), dim * KV_BLOCK * item_bytes
        for index in range(2 * rows):
            sums[index] = splat(0.0)
        for column in range(dim):
            line = keys + column * KV_BLOCK * item_bytes
            prefetch(line + values_offset)
            for index in range(2 * rows):
                key = read(line + index % 2 * vector_bytes, LANES)
                sums[index] = fma(repeat_f32(queries[index // 2] + 4 * column), key, sums[index])
        for index in range(2 * rows):
            store(scores, index // 2 * SPAN + start + index % 2 * LANES, sums[index] * splat(scale))

    @helper
    def gather(sums: list[Floats], rows: int, weights: int, count: int, values: int, stride: int, ahead: int) -> None:
        for slot in range(count):
            prefetch(ahead + slot * stride)
            for index in range(2 * rows):
                value = read(values + slot * stride + index % 2 * vector_bytes, LANES)
                sums[index] = fma(repeat_f32(weights + 4 * (index // 2 * SPAN + slot)), value, sums[index])

    @helper
    def attend_rows(
        rows: int, queries: Ints1D, lengths: Ints1D, outs: Ints1D, table: int, offset: int, dim: int, scale: float
    ) -> None:
        scores, results, state = float_scratch(_SCORES), float_scratch(_RESULTS), float_scratch(_STATES)
        sums, longest, stride = float_registers(), lengths[rows - 1], padded(dim) * item_bytes
        blocks = ints_at(table, pieces_of(longest, KV_BLOCK))
        for row in range(rows):
            state[4 * row + _PEAK], state[4 * row + _MASS] = _NO_SCORE, 0.0
            for column in range(0, padded(dim), LANES):
                store(results, row * MAX_HEAD_DIM + column, splat(0.0))
        for span in range(0, longest, SPAN):
            length = min(SPAN, longest - span)
            for start in range(0, length, KV_BLOCK):
                score(rows, queries, blocks[(span + start) // KV_BLOCK] + offset, dim, scale, scores, start)
            for row in range(rows):
                _soften(scores, row * SPAN, lengths[row] - span, length, state, 4 * row)
            for column in range(0, padded(dim), 2 * LANES):
                for index in range(2 * rows):
                    sums[index] = splat(0.0)
                for start in range(0, length, KV_BLOCK):
                    block, within = (span + start) // KV_BLOCK, offset + column * item_bytes
                    values = blocks[block] + within + dim * KV_BLOCK * item_bytes
                    next_keys = blocks[min(block + SPAN // KV_BLOCK, len(blocks) - 1)] + within
                    gather(sums, rows, at(scores, start), min(KV_BLOCK, length - start), values, stride, next_keys)
                for index in range(2 * rows):
                    target = index // 2 * MAX_HEAD_DIM + column + index % 2 * LANES
                    old, new = splat(state[index // 2 * 4 + _OLD_WEIGHT]), splat(state[index // 2 * 4 + _NEW_WEIGHT])
                    store(results, target, fma(load(results, target), old, sums[index] * new))
        for row in range(rows):
            for column in range(0, dim, LANES):
                result = load(results, row * MAX_HEAD_DIM + column) / splat(state[4 * row + _MASS])
                write_f32(outs[row] + 4 * column, dim - column, result)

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
        scale: float,
        out: Floats2D,
    ) -> None:
        queries, lengths, outs = int_scratch(ROWS), int_scratch(ROWS), int_scratch(ROWS)
        group, tokens = heads // kv_heads, len(qkv)
        first = start * group
        while first < stop * group:
            # Take the next queries that read the same head of the same sequence.
            head, table, rows = first // group // tokens, tables[first // group % tokens], 0
            for query in range(first, min(first + ROWS, stop * group, (head + 1) * tokens * group)):
                token, column = query // group % tokens, (head * group + query % group) * dim
                if tables[token] != table:
                    break
                queries[rows], outs[rows] = at(qkv[token], column), at(out[token], column)
                lengths[rows] = positions[token] + 1
                rows += 1
            offset = layer_offset + head * head_bytes(dim)
            if rows == ROWS:
                attend_rows(ROWS, queries, lengths, outs, table, offset, dim, scale)
            elif rows >= 2:
                rows = 2
                attend_rows(2, queries, lengths, outs, table, offset, dim, scale)
            else:
                attend_rows(1, queries, lengths, outs, table, offset, dim, scale)
            first += rows

    kernel(append, prefix)
    kernel(attend, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
