"""Causal grouped-query attention over a paged KV cache. A piece is one KV head of one token, head by head.
Where spans are set aside, it is one KV head of all tokens, in one span at most.

Keys lie with a position in each lane and values with a dimension in each lane, so every sum runs in plain order. The
softmax is taken over spans at fixed positions, which are merged in order. A query's result therefore has the same bits
whichever other queries are computed beside it.
"""

from collections.abc import Callable

from colibri_kernels.common.layout import KV_BLOCK, LANES, MAX_HEAD_DIM, SPAN, Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.maths import padded, pieces_of
from colibri_kernels.cpu.native.memory import (
    at,
    float_scratch,
    floats_at,
    i16s_at,
    i32s_at,
    int_scratch,
    ints_at,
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
from colibri_kernels.cpu.native.softmax import NO_SCORE, STATE, begin, finish, merge, set_aside, soften

QUERIES = BACKEND.attention_rows  # queries that share each read of the cache
_SCORES, _RESULTS, _STATES = QUERIES * SPAN, QUERIES * MAX_HEAD_DIM, QUERIES * STATE


@helper
def _rotate(head: int, turns: Floats1D) -> None:
    """RoPE in place, on as many dimensions as `turns` has. Dimension i pairs with dimension i + half."""
    half = len(turns) // 2
    for pair in range(0, half, LANES):
        first, second, count = head + 4 * pair, head + 4 * (half + pair), half - pair
        cos, sin = read_f32(at(turns, pair), count), read_f32(at(turns, half + pair), count)
        a, b = read_f32(first, count), read_f32(second, count)
        write_f32(first, count, a * cos - b * sin)
        write_f32(second, count, b * cos + a * sin)


@helper
def _part_pairs(head: int, dim: int) -> None:
    """From pairs side by side to the order that `_rotate` takes."""
    values, seconds = floats_at(head, dim), float_scratch(MAX_HEAD_DIM)
    for pair in range(dim // 2):
        seconds[pair], values[pair] = values[2 * pair + 1], values[2 * pair]
    for pair in range(dim // 2):
        values[dim // 2 + pair] = seconds[pair]


def _define(
    prefix: str, item_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    vector_bytes, items_at = LANES * item_bytes, i16s_at if item_bytes == 2 else i32s_at

    @helper
    def head_bytes(dim: int) -> int:
        return (dim + padded(dim)) * KV_BLOCK * item_bytes

    def append(
        start: int,
        stop: int,
        qkv: Floats2D,
        turns: Floats2D,
        is_interleaved: int,
        heads: int,
        kv_heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
    ) -> None:
        group, rounded = heads // kv_heads, at(float_scratch(MAX_HEAD_DIM), 0)
        for piece in range(start, stop):
            token, head = piece // kv_heads, piece % kv_heads
            key = at(qkv[token], padded(heads * dim) + head * dim)
            value = key + 4 * padded(kv_heads * dim)
            for member in range(group + 1):
                turned = at(qkv[token], (head * group + member) * dim) if member < group else key
                if is_interleaved:
                    _part_pairs(turned, turns.shape[1])
                _rotate(turned, turns[token])
            block, slot = positions[token] // KV_BLOCK, positions[token] % KV_BLOCK
            keys = ints_at(tables[token], block + 1)[block] + layer_offset + head * head_bytes(dim)
            values = keys + (dim * KV_BLOCK + slot * padded(dim)) * item_bytes
            for index in range(0, padded(dim), LANES):
                write(rounded + index * item_bytes, LANES, read_f32(key + 4 * index, dim - index))
                write(values + index * item_bytes, LANES, read_f32(value + 4 * index, dim - index))
            for index in range(dim):
                items_at(keys, dim * KV_BLOCK)[index * KV_BLOCK + slot] = items_at(rounded, dim)[index]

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
        rows: int,
        queries: Ints1D,
        lengths: Ints1D,
        outs: Ints1D,
        table: int,
        offset: int,
        dim: int,
        window: int,
        scale: float,
        part: int,
        parts: int,
        partials: Floats2D,
    ) -> None:
        """With `parts`, `outs` lists the queries' numbers."""
        scores, results, states = float_scratch(_SCORES), float_scratch(_RESULTS), float_scratch(_STATES)
        sums, longest, stride = float_registers(), lengths[rows - 1], padded(dim) * item_bytes
        blocks, earliest = ints_at(table, pieces_of(longest, KV_BLOCK)), max(0, lengths[0] - window)
        for row in range(rows):
            begin(results, states, row, dim)
        first, spans = earliest // SPAN, pieces_of(longest, SPAN) - earliest // SPAN
        if parts:
            first, spans = first + part * spans // parts, (part + 1) * spans // parts - part * spans // parts
        for span in range(first * SPAN, (first + spans) * SPAN, SPAN):
            skipped, length = max(0, earliest - earliest % KV_BLOCK - span), min(SPAN, longest - span)
            for start in range(skipped, length, KV_BLOCK):
                score(rows, queries, blocks[(span + start) // KV_BLOCK] + offset, dim, scale, scores, start)
            for row in range(rows):
                forgotten = lengths[row] - window - span
                for index in range(min(forgotten, length)):
                    scores[row * SPAN + index] = NO_SCORE
                soften(scores, states, row, lengths[row] - span if forgotten < length else 0, length)
            for column in range(0, padded(dim), 2 * LANES):
                for index in range(2 * rows):
                    sums[index] = splat(0.0)
                for start in range(skipped, length, KV_BLOCK):
                    block, within = (span + start) // KV_BLOCK, offset + column * item_bytes
                    values = blocks[block] + within + dim * KV_BLOCK * item_bytes
                    next_keys = blocks[min(block + SPAN // KV_BLOCK, len(blocks) - 1)] + within
                    gather(sums, rows, at(scores, start), min(KV_BLOCK, length - start), values, stride, next_keys)
                for index in range(2 * rows):
                    merge(results, states, index // 2, column + index % 2 * LANES, sums[index])
        for row in range(rows):
            if not parts:
                finish(results, states, row, dim, outs[row])
            elif spans:
                set_aside(results, states, row, dim, partials[first * (len(partials) // parts) + outs[row]])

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
        window: int,
        scale: float,
        partials: Floats2D,
        out: Floats2D,
    ) -> None:
        queries, lengths, outs = int_scratch(QUERIES), int_scratch(QUERIES), int_scratch(QUERIES)
        group, tokens = heads // kv_heads, len(qkv)
        parts = len(partials) // (tokens * heads)
        size = tokens * group if parts else group  # queries in a piece
        first = start * size
        while first < stop * size:
            # Take the next queries that read the same head of the same sequence.
            unit, table, rows = first // group // tokens, tables[first // group % tokens], 0
            head, part = unit // max(1, parts), unit % max(1, parts)
            for query in range(first, min(first + QUERIES, stop * size, (unit + 1) * tokens * group)):
                token, number = query // group % tokens, head * group + query % group
                if tables[token] != table:
                    break
                queries[rows], lengths[rows] = at(qkv[token], number * dim), positions[token] + 1
                outs[rows] = token * heads + number if parts else at(out[token], number * dim)
                rows += 1
            offset = layer_offset + head * head_bytes(dim)
            if rows == QUERIES:
                attend_rows(QUERIES, queries, lengths, outs, table, offset, dim, window, scale, part, parts, partials)
            elif rows >= 2:
                rows = 2
                attend_rows(2, queries, lengths, outs, table, offset, dim, window, scale, part, parts, partials)
            else:
                attend_rows(1, queries, lengths, outs, table, offset, dim, window, scale, part, parts, partials)
            first += rows

    kernel(append, prefix)
    kernel(attend, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
