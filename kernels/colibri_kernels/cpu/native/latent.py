"""Latent attention. All heads share one short entry for each position, which serves as both key and value.

A head's keys and values would be two products of that latent with its rows of one matrix. We never form them: `absorb`
takes the query through the key rows instead, and `linear_by_head` takes the attended latent through the value rows.
"""

from collections.abc import Callable

from colibri_kernels.common.layout import (
    COLUMNS,
    KV_BLOCK,
    KV_SPLIT,
    LANES,
    LATENT_HEADS,
    MAX_HEAD_DIM,
    PANEL,
    ROWS,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.linear import multiply, read_row
from colibri_kernels.cpu.native.maths import ceil_div, padded, quantize_row
from colibri_kernels.cpu.native.memory import address_of, float_scratch, int_scratch, ints_at, load, store
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    lane_sum,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f16,
    write_f32,
)
from colibri_kernels.cpu.native.softmax import STATE, begin, finish, merge, save_partial, softmax_split

BLOCK_HEADS = 2 * BACKEND.product_strips  # heads that are computed together, against as many positions or vectors
_DECODED_ROWS = 8
_DECODED = _DECODED_ROWS * MAX_HEAD_DIM
_PRODUCTS = TOKEN_BLOCK * PANEL
_SCORES = BLOCK_HEADS * KV_SPLIT
_RESULTS = BLOCK_HEADS * MAX_HEAD_DIM
_STATES = BLOCK_HEADS * STATE


@kernel
def absorb(
    start: int, stop: int, matrix: Ints1D, q: Floats2D, heads: int, nope: int, rotary: int, out: Floats2D
) -> None:
    """Multiply queries by the transposed key rows. A work item is one head of one block of tokens.

    `out` has a row for each head of each token.
    """
    decoded = float_scratch(_DECODED)
    factors = float_registers()
    rank = matrix[COLUMNS]
    for item in range(start, stop):
        head, first = item % heads, item // heads * TOKEN_BLOCK
        last = min(len(q), first + TOKEN_BLOCK)
        query = head * (nope + rotary)
        for row in range(0, nope, _DECODED_ROWS):
            for index in range(_DECODED_ROWS):
                number = head * (matrix[ROWS] // heads) + min(row + index, nope - 1)
                read_row(matrix, number, address_of(decoded, index * MAX_HEAD_DIM))
            for token in range(first, last):
                target = out[token * heads + head]
                for index in range(_DECODED_ROWS):
                    factors[index] = splat(q[token, query + row + index]) if row + index < nope else splat(0.0)
                for column in range(0, rank, LANES):
                    total = load(target, column) if row else splat(0.0)
                    for index in range(_DECODED_ROWS):
                        total = fma(factors[index], load(decoded, index * MAX_HEAD_DIM + column), total)
                    store(target, column, total)
        for token in range(first, last):
            for column in range(rotary):
                out[token * heads + head, padded(rank) + column] = q[token, query + nope + column]


@kernel
def separate_queries(
    start: int, stop: int, q: Floats2D, nope: int, rotary: int, parts: Floats2D, out: Floats2D
) -> None:
    """For transposed key rows: copy each head's nope part to `parts`, and its rotary part to `out`."""
    heads, end = len(out) // len(q), out.shape[1] - padded(rotary)
    for row in range(start, stop):
        query = q[row // heads]
        first = row % heads * (nope + rotary)
        for column in range(nope):
            parts[row, column] = query[first + column]
        for column in range(rotary):
            out[row, end + column] = query[first + nope + column]
        quantize_row(parts[row], nope)


@kernel
def linear_by_head(
    start: int, stop: int, matrix: Ints1D, x: Floats2D, skipped: int, stride: int, out: Floats2D
) -> None:
    """Each head's activations times its own rows, less the first `skipped`, into columns that are `stride` apart.

    A work item is one head of one block of tokens. A head's rows needn't start with a panel.
    """
    inputs = int_scratch(TOKEN_BLOCK)
    products = float_scratch(_PRODUCTS)
    heads = len(x) // len(out)
    head_rows = matrix[ROWS] // heads
    for item in range(start, stop):
        head, first = item % heads, item // heads * TOKEN_BLOCK
        tokens = min(TOKEN_BLOCK, len(out) - first)
        lowest = head * head_rows + skipped
        end = (head + 1) * head_rows
        for token in range(tokens):
            inputs[token] = address_of(x, (first + token) * heads + head)
        for panel in range(lowest // PANEL, ceil_div(end, PANEL)):
            multiply(matrix, 0, panel, inputs, tokens, address_of(products, 0), 4 * PANEL)
            for token in range(tokens):
                for row in range(max(lowest, panel * PANEL), min(end, (panel + 1) * PANEL)):
                    out[first + token, head * stride + row - lowest] = products[token * PANEL + row % PANEL]


def _define(
    prefix: str, element_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    @helper
    def entry_at(table: int, position: int, layer_offset: int, width: int) -> int:
        block = position // KV_BLOCK
        return ints_at(table, block + 1)[block] + layer_offset + position % KV_BLOCK * width * element_bytes

    @helper
    def store_padded(source: int, count: int, target: int) -> None:
        for column in range(0, padded(count), LANES):
            write(target + column * element_bytes, LANES, read_f32(source + 4 * column, count - column))

    def append_latent(
        start: int, stop: int, x: Floats2D, rank: int, rotary: int, tables: Ints1D, positions: Ints1D, layer_offset: int
    ) -> None:
        for token in range(start, stop):
            entry = entry_at(tables[token], positions[token], layer_offset, padded(rank) + padded(rotary))
            store_padded(address_of(x, token), rank, entry)
            store_padded(address_of(x[token], rank), rotary, entry + padded(rank) * element_bytes)

    @helper
    def score(queries: Ints1D, entries: Ints1D, first: int, width: int, scale: float, scores: Floats1D) -> None:
        sums = float_registers()
        for index in range(BLOCK_HEADS * BLOCK_HEADS):
            sums[index] = splat(0.0)
        for column in range(0, width, LANES):
            for index in range(BLOCK_HEADS * BLOCK_HEADS):
                key = read(entries[first + index % BLOCK_HEADS] + column * element_bytes, LANES)
                sums[index] = fma(read_f32(queries[index // BLOCK_HEADS] + 4 * column, LANES), key, sums[index])
        for index in range(BLOCK_HEADS * BLOCK_HEADS):
            scores[index // BLOCK_HEADS * KV_SPLIT + first + index % BLOCK_HEADS] = lane_sum(sums[index]) * scale

    @helper
    def add_values(sums: list[Floats], weights: Floats1D, entries: Ints1D, length: int, column: int, last: int) -> None:
        for index in range(BLOCK_HEADS * BLOCK_HEADS):
            sums[index] = splat(0.0)
        for slot in range(length):
            for index in range(BLOCK_HEADS * BLOCK_HEADS):
                value = read(entries[slot] + min(column + index % BLOCK_HEADS * LANES, last) * element_bytes, LANES)
                sums[index] = fma(
                    repeat_f32(address_of(weights, index // BLOCK_HEADS * KV_SPLIT + slot)), value, sums[index]
                )

    def attend_latent(
        start: int,
        stop: int,
        absorbed: Floats2D,
        rank: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
        selected: Ints2D,
        scale: float,
        partials: Floats2D,
        out: Floats2D,
    ) -> None:
        """A work item is a group of heads of one token. With split-KV, it covers at most one split.

        If `selected` has no columns, all positions so far are attended to.
        """
        scores = float_scratch(_SCORES)
        results = float_scratch(_RESULTS)
        states = float_scratch(_STATES)
        queries = int_scratch(BLOCK_HEADS)
        entries = int_scratch(KV_SPLIT)
        sums = float_registers()
        heads = len(absorbed) // len(positions)
        width = absorbed.shape[1]
        limit = selected.shape[1]
        head_groups = ceil_div(heads, LATENT_HEADS)
        parts = max(1, len(partials) // len(absorbed))
        for item in range(start, stop):
            token = item // head_groups // parts
            part = item // head_groups % parts
            head_group = item % head_groups
            is_sparse = 0 < limit <= positions[token]
            end = token * heads + min(heads, (head_group + 1) * LATENT_HEADS)
            count = limit if is_sparse else positions[token] + 1
            earliest = part * ceil_div(count, KV_SPLIT) // parts
            latest = (part + 1) * ceil_div(count, KV_SPLIT) // parts
            for first in range(token * heads + head_group * LATENT_HEADS, end if earliest < latest else 0, BLOCK_HEADS):
                for row in range(BLOCK_HEADS):
                    queries[row] = address_of(absorbed, min(first + row, end - 1))
                    begin(results, states, row, rank)
                for split in range(earliest * KV_SPLIT, latest * KV_SPLIT, KV_SPLIT):
                    length = min(KV_SPLIT, count - split)
                    for slot in range(ceil_div(length, BLOCK_HEADS) * BLOCK_HEADS):
                        number = min(split + slot, count - 1)
                        position = selected[token, number] if is_sparse else number
                        entries[slot] = entry_at(tables[token], position, layer_offset, width)
                    for slot in range(0, length, BLOCK_HEADS):
                        score(queries, entries, slot, width, scale, scores)
                    for row in range(BLOCK_HEADS):
                        softmax_split(scores, states, row, length, length)
                    for column in range(0, rank, BLOCK_HEADS * LANES):
                        add_values(sums, scores, entries, length, column, width - LANES)
                        for index in range(BLOCK_HEADS * BLOCK_HEADS):
                            merge(
                                results, states, index // BLOCK_HEADS, column + index % BLOCK_HEADS * LANES, sums[index]
                            )
                for row in range(min(BLOCK_HEADS, end - first)):
                    if len(partials):
                        save_partial(results, states, row, rank, partials[earliest * len(absorbed) + first + row])
                    else:
                        finish(results, states, row, rank, address_of(out, first + row))

    kernel(append_latent, prefix)
    kernel(attend_latent, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
