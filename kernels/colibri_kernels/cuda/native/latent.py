"""Latent attention, and taking its queries through the key rows. The CPU's `latent.py` says why."""

from numba import cuda

from colibri_kernels.common.layout import KV_SPLIT, LANES, MAX_HEAD_DIM
from colibri_kernels.cuda.abi import ABSORB_TOKENS, ATTENTION_QUERIES, ATTENTION_THREADS, WARP
from colibri_kernels.cuda.native.instructions import ZERO, div_mod, fma, multiply
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate
from colibri_kernels.cuda.native.language import Floats, Longs, device, kernel
from colibri_kernels.cuda.native.maths import lane, lane_sum, padded, read_or_zero, write_activation
from colibri_kernels.cuda.native.memory import at, block_x, block_y, block_z, float_registers, shared_floats, thread
from colibri_kernels.cuda.native.softmax import (
    Rows,
    add_scores,
    begin_row,
    define_add_split,
    new_rows,
    partial_at,
    splits_of_block,
)
from colibri_kernels.cuda.tuning import ROW_THREADS

_QUERY_VALUES = 2 * MAX_HEAD_DIM * ATTENTION_QUERIES
_POSITIONS = 4  # that a half warp scores at once
_SUMS = _POSITIONS * ATTENTION_QUERIES
_POSITIONS_AT_ONCE = _POSITIONS * ATTENTION_THREADS // LANES


@kernel
def absorb(
    keys: Floats, q: Floats, q_width: int, tokens: int, heads: int, nope: int, rotary: int, rank: int, out: Floats
) -> None:
    """`keys` has each head's decoded key rows. `block_y` is the head, and a thread takes one column of a few tokens."""
    out_width = padded(rank) + padded(rotary)
    first = block_x() * ABSORB_TOKENS
    queries = at(q, block_y() * (nope + rotary))
    sums = float_registers(ABSORB_TOKENS)
    for column in range(thread(), rank, ROW_THREADS):
        for token in range(ABSORB_TOKENS):
            sums[token] = ZERO
        for row in range(nope):
            key = keys[(block_y() * nope + row) * padded(rank) + column]
            for token in range(ABSORB_TOKENS):
                sums[token] = fma(queries[min(first + token, tokens - 1) * q_width + row], key, sums[token])
        for token in range(ABSORB_TOKENS):
            if first + token < tokens:
                out[((first + token) * heads + block_y()) * out_width + column] = sums[token]
    for token in range(first, min(first + ABSORB_TOKENS, tokens)):
        for column in range(thread(), rotary, ROW_THREADS):
            target = (token * heads + block_y()) * out_width + padded(rank) + column
            out[target] = queries[token * q_width + nope + column]


@kernel
def separate_queries(
    q: Floats,
    q_width: int,
    heads: int,
    nope: int,
    rotary: int,
    parts: Floats,
    parts_width: int,
    out: Floats,
    width: int,
) -> None:
    """For transposed key rows: each head's nope part goes to `parts`, and its rotary part to the end of `out`."""
    query = at(q, block_x() * q_width + block_y() * (nope + rotary))
    row = block_x() * heads + block_y()
    for column in range(thread(), padded(nope), WARP):
        write_activation(at(parts, row * parts_width), nope, column, read_or_zero(query, column, nope))
    for column in range(thread(), rotary, WARP):
        out[(row + 1) * width - padded(rotary) + column] = query[nope + column]


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, read, _, _ = encoding
    add_split = define_add_split(encoding)

    @device
    def score(rows: Rows, queries: Floats, count: int, width: int, scale: float) -> None:
        sums = float_registers(_SUMS)
        for start in range(0, count, _POSITIONS_AT_ONCE):
            first = start + div_mod(thread(), LANES)[0] * _POSITIONS
            for index in range(_SUMS):
                sums[index] = ZERO
            for columns in range(0, width, 2 * LANES):
                for step in range(2 * _POSITIONS):
                    half, position = div_mod(step, _POSITIONS)
                    column = columns + half * LANES + lane()
                    key = read(rows.values[first + position], column)
                    add_scores(at(sums, position * ATTENTION_QUERIES), queries, column, key)
            for index in range(_SUMS):
                total = multiply(lane_sum(sums[index]), scale)
                if lane() == 0:
                    rows.scores[first * ATTENTION_QUERIES + index] = total

    def attend_latent(
        absorbed: Floats,
        width: int,
        tokens: int,
        heads: int,
        rank: int,
        tables: Longs,
        positions: Longs,
        layer_offset: int,
        selected: Longs,
        limit: int,
        scale: float,
        partials: int,
        out: int,
        out_width: int,
    ) -> None:
        """`block_x` is the token, and `block_y` counts its heads. Past `limit`, it attends to `selected` alone."""
        queries = shared_floats(_QUERY_VALUES)
        rows = new_rows()
        token = block_x()
        is_sparse = limit <= positions[token]
        length = min(limit, positions[token] + 1)
        splits = splits_of_block(0, length, partials)
        if splits[0] < splits[1]:
            column, row = div_mod(thread(), ATTENTION_QUERIES)
            head = block_y() * ATTENTION_QUERIES + row
            query = token * heads + min(head, heads - 1)
            for index in range(column, width, ATTENTION_THREADS // ATTENTION_QUERIES):
                queries[index * ATTENTION_QUERIES + row] = absorbed[query * width + index]
            if column == 0:
                target = out + 4 * query * out_width
                if partials:
                    target = partial_at(partials, block_z(), tokens * heads, query, rank)
                begin_row(rows, row, length if head < heads else 0, target)
        for split in range(splits[0], splits[1]):
            count = min(KV_SPLIT, length - split * KV_SPLIT)
            for index in range(thread(), KV_SPLIT, ATTENTION_THREADS):
                number = split * KV_SPLIT + min(index, count - 1)
                block, slot = locate(tables[token], selected[token * limit + number] if is_sparse else number)
                rows.values[index] = block + layer_offset + slot * width * element_bytes
            cuda.syncthreads()
            score(rows, queries, count, width, scale)
            add_split(rows, split, splits, count, length, rank, partials)

    kernel(attend_latent, f"{name}_attend_latent")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
