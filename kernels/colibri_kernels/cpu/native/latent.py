"""Latent attention. All heads share one short entry for each position, which serves as both key and value.

A head's keys and values would be two products of that latent with its rows of one matrix. We never form them: `absorb`
takes the query through the key rows instead, and `by_head` takes the attended latent through the value rows.
"""

from collections.abc import Callable

from colibri_kernels.common.layout import (
    COLUMNS,
    KV_BLOCK,
    LANES,
    LATENT_HEADS,
    MAX_HEAD_DIM,
    PANEL,
    ROWS,
    SPAN,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.linear import multiply, read_row
from colibri_kernels.cpu.native.maths import padded, pieces_of, quantize_row
from colibri_kernels.cpu.native.memory import at, float_scratch, int_scratch, ints_at, load, store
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
from colibri_kernels.cpu.native.softmax import STATE, begin, finish, merge, set_aside, soften

SIDE = 2 * BACKEND.product_strips  # heads that are computed together, against as many positions or vectors
_DECODED_ROWS = 8
_DECODED, _PRODUCTS = _DECODED_ROWS * MAX_HEAD_DIM, TOKEN_BLOCK * PANEL
_SCORES, _RESULTS, _STATES = SIDE * SPAN, SIDE * MAX_HEAD_DIM, SIDE * STATE


@kernel
def absorb(
    start: int, stop: int, matrix: Ints1D, q: Floats2D, heads: int, plain: int, rotary: int, out: Floats2D
) -> None:
    """The transposed product. A piece is one head of one block of tokens; `out` has a row for each head of each."""
    decoded, factors, rank = float_scratch(_DECODED), float_registers(), matrix[COLUMNS]
    for piece in range(start, stop):
        head, first = piece % heads, piece // heads * TOKEN_BLOCK
        last, query = min(len(q), first + TOKEN_BLOCK), head * (plain + rotary)
        for row in range(0, plain, _DECODED_ROWS):
            for index in range(_DECODED_ROWS):
                number = head * (matrix[ROWS] // heads) + min(row + index, plain - 1)
                read_row(matrix, number, at(decoded, index * MAX_HEAD_DIM))
            for token in range(first, last):
                target = out[token * heads + head]
                for index in range(_DECODED_ROWS):
                    factors[index] = splat(q[token, query + row + index]) if row + index < plain else splat(0.0)
                for column in range(0, rank, LANES):
                    total = load(target, column) if row else splat(0.0)
                    for index in range(_DECODED_ROWS):
                        total = fma(factors[index], load(decoded, index * MAX_HEAD_DIM + column), total)
                    store(target, column, total)
        for token in range(first, last):
            for column in range(rotary):
                out[token * heads + head, padded(rank) + column] = q[token, query + plain + column]


@kernel
def part_queries(start: int, stop: int, q: Floats2D, plain: int, rotary: int, parts: Floats2D, out: Floats2D) -> None:
    """For key rows that are stored transposed: each head's plain part as activations, and its rotary part in `out`."""
    heads, end = len(out) // len(q), out.shape[1] - padded(rotary)
    for row in range(start, stop):
        query, first = q[row // heads], row % heads * (plain + rotary)
        for column in range(plain):
            parts[row, column] = query[first + column]
        for column in range(rotary):
            out[row, end + column] = query[first + plain + column]
        quantize_row(parts[row], plain)


@kernel
def by_head(start: int, stop: int, matrix: Ints1D, x: Floats2D, skipped: int, stride: int, out: Floats2D) -> None:
    """Each head's activations times its own rows, less the first `skipped`, into columns that are `stride` apart.

    A piece is one head of one block of tokens. A head's rows needn't start with a panel.
    """
    inputs, products, heads = int_scratch(TOKEN_BLOCK), float_scratch(_PRODUCTS), len(x) // len(out)
    head_rows = matrix[ROWS] // heads
    for piece in range(start, stop):
        head, first = piece % heads, piece // heads * TOKEN_BLOCK
        tokens, lowest, end = min(TOKEN_BLOCK, len(out) - first), head * head_rows + skipped, (head + 1) * head_rows
        for token in range(tokens):
            inputs[token] = at(x, (first + token) * heads + head)
        for panel in range(lowest // PANEL, pieces_of(end, PANEL)):
            multiply(matrix, 0, panel, inputs, tokens, at(products, 0), 4 * PANEL)
            for token in range(tokens):
                for row in range(max(lowest, panel * PANEL), min(end, (panel + 1) * PANEL)):
                    out[first + token, head * stride + row - lowest] = products[token * PANEL + row % PANEL]


def _define(
    prefix: str, item_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    @helper
    def entry_at(table: int, position: int, layer_offset: int, width: int) -> int:
        block = position // KV_BLOCK
        return ints_at(table, block + 1)[block] + layer_offset + position % KV_BLOCK * width * item_bytes

    @helper
    def keep(source: int, count: int, target: int) -> None:
        for column in range(0, padded(count), LANES):
            write(target + column * item_bytes, LANES, read_f32(source + 4 * column, count - column))

    def append_latent(
        start: int, stop: int, x: Floats2D, rank: int, rotary: int, tables: Ints1D, positions: Ints1D, layer_offset: int
    ) -> None:
        for token in range(start, stop):
            entry = entry_at(tables[token], positions[token], layer_offset, padded(rank) + padded(rotary))
            keep(at(x, token), rank, entry)
            keep(at(x[token], rank), rotary, entry + padded(rank) * item_bytes)

    @helper
    def score(queries: Ints1D, entries: Ints1D, first: int, width: int, scale: float, scores: Floats1D) -> None:
        sums = float_registers()
        for index in range(SIDE * SIDE):
            sums[index] = splat(0.0)
        for column in range(0, width, LANES):
            for index in range(SIDE * SIDE):
                key = read(entries[first + index % SIDE] + column * item_bytes, LANES)
                sums[index] = fma(read_f32(queries[index // SIDE] + 4 * column, LANES), key, sums[index])
        for index in range(SIDE * SIDE):
            scores[index // SIDE * SPAN + first + index % SIDE] = lane_sum(sums[index]) * scale

    @helper
    def gather(sums: list[Floats], weights: Floats1D, entries: Ints1D, length: int, column: int, last: int) -> None:
        for index in range(SIDE * SIDE):
            sums[index] = splat(0.0)
        for slot in range(length):
            for index in range(SIDE * SIDE):
                value = read(entries[slot] + min(column + index % SIDE * LANES, last) * item_bytes, LANES)
                sums[index] = fma(repeat_f32(at(weights, index // SIDE * SPAN + slot)), value, sums[index])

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
        """A piece is a team of heads of one token, in one span at most if spans are set aside.

        With no columns in `selected`, all positions so far are attended to.
        """
        scores, results, states = float_scratch(_SCORES), float_scratch(_RESULTS), float_scratch(_STATES)
        queries, entries, sums = int_scratch(SIDE), int_scratch(SPAN), float_registers()
        heads, width, limit = len(absorbed) // len(positions), absorbed.shape[1], selected.shape[1]
        teams, parts = pieces_of(heads, LATENT_HEADS), max(1, len(partials) // len(absorbed))
        for piece in range(start, stop):
            token, part, team = piece // teams // parts, piece // teams % parts, piece % teams
            is_sparse, end = 0 < limit <= positions[token], token * heads + min(heads, (team + 1) * LATENT_HEADS)
            count = limit if is_sparse else positions[token] + 1
            earliest, latest = part * pieces_of(count, SPAN) // parts, (part + 1) * pieces_of(count, SPAN) // parts
            for first in range(token * heads + team * LATENT_HEADS, end if earliest < latest else 0, SIDE):
                for row in range(SIDE):
                    queries[row] = at(absorbed, min(first + row, end - 1))
                    begin(results, states, row, rank)
                for span in range(earliest * SPAN, latest * SPAN, SPAN):
                    length = min(SPAN, count - span)
                    for slot in range(pieces_of(length, SIDE) * SIDE):
                        number = min(span + slot, count - 1)
                        position = selected[token, number] if is_sparse else number
                        entries[slot] = entry_at(tables[token], position, layer_offset, width)
                    for slot in range(0, length, SIDE):
                        score(queries, entries, slot, width, scale, scores)
                    for row in range(SIDE):
                        soften(scores, states, row, length, length)
                    for column in range(0, rank, SIDE * LANES):
                        gather(sums, scores, entries, length, column, width - LANES)
                        for index in range(SIDE * SIDE):
                            merge(results, states, index // SIDE, column + index % SIDE * LANES, sums[index])
                for row in range(min(SIDE, end - first)):
                    if len(partials):
                        set_aside(results, states, row, rank, partials[earliest * len(absorbed) + first + row])
                    else:
                        finish(results, states, row, rank, at(out, first + row))

    kernel(append_latent, prefix)
    kernel(attend_latent, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
