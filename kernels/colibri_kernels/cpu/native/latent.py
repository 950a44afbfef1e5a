"""Latent attention. All heads share one short row for each position, which serves as both key and value.

A head's keys and values would be two products of that latent with its rows of one matrix. We never form them: `absorb`
takes the query through the key rows instead, and `linear_by_head` takes the attended latent through the value rows.
Between the two comes `row_attention.py`.
"""

from collections.abc import Callable

from colibri_kernels.common.layout import COLUMNS, LANES, MAX_HEAD_DIM, PANEL, ROWS, TOKEN_BLOCK, Floats2D, Ints1D
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.linear import multiply, read_row
from colibri_kernels.cpu.native.maths import ceil_div, padded, quantize_row, row_at
from colibri_kernels.cpu.native.memory import address_of, float_scratch, int_scratch, load, store
from colibri_kernels.cpu.native.simd import float_registers, fma, read_f32, splat, write_f16, write_f32

_DECODED_ROWS = 8
_DECODED = _DECODED_ROWS * MAX_HEAD_DIM
_PRODUCTS = TOKEN_BLOCK * PANEL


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


def _define(prefix: str, element_bytes: int, write: Callable[[int, int, Floats], None]) -> None:
    @helper
    def store_padded(source: int, count: int, target: int) -> None:
        for column in range(0, padded(count), LANES):
            write(target + column * element_bytes, LANES, read_f32(source + 4 * column, count - column))

    def append_latent(
        start: int, stop: int, x: Floats2D, rank: int, rotary: int, tables: Ints1D, positions: Ints1D, layer_offset: int
    ) -> None:
        row_bytes = (padded(rank) + padded(rotary)) * element_bytes
        for token in range(start, stop):
            row = row_at(tables[token], positions[token], layer_offset, row_bytes)
            store_padded(address_of(x, token), rank, row)
            store_padded(address_of(x[token], rank), rotary, row + padded(rank) * element_bytes)

    kernel(append_latent, prefix)


_define("f16_", 2, write_f16)
_define("f32_", 4, write_f32)
