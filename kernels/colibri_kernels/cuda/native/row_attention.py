"""Attention over a cache that has a row for each position. The CPU's `row_attention.py` describes it."""

from collections.abc import Callable

from numba import cuda

from colibri_kernels.common.layout import KV_BLOCK, KV_SPLIT, LANES, MAX_HEAD_DIM
from colibri_kernels.cuda.abi import ATTENTION_QUERIES, ATTENTION_THREADS
from colibri_kernels.cuda.native.instructions import ZERO, div_mod, multiply
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate
from colibri_kernels.cuda.native.language import Floats, Longs, device, kernel
from colibri_kernels.cuda.native.maths import ceil_div, lane, lane_sum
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

_QUERY_VALUES = 2 * MAX_HEAD_DIM * ATTENTION_QUERIES
_POSITIONS = 4  # that a half warp scores at once
_SUMS = _POSITIONS * ATTENTION_QUERIES
_POSITIONS_AT_ONCE = _POSITIONS * ATTENTION_THREADS // LANES


def define_score(encoding: KVEncoding) -> Callable[[Rows, Floats, int, int, int, float], None]:
    read = encoding.read

    @device
    def score(rows: Rows, queries: Floats, count: int, keys_offset: int, width: int, scale: float) -> None:
        sums = float_registers(_SUMS)
        for start in range(0, count, _POSITIONS_AT_ONCE):
            first = start + div_mod(thread(), LANES)[0] * _POSITIONS
            for index in range(_SUMS):
                sums[index] = ZERO
            for columns in range(0, width, 2 * LANES):
                for step in range(2 * _POSITIONS):
                    half, position = div_mod(step, _POSITIONS)
                    column = columns + half * LANES + lane()
                    key = read(rows.values[first + position] + keys_offset, column)
                    add_scores(at(sums, position * ATTENTION_QUERIES), queries, column, key)
            for index in range(_SUMS):
                total = multiply(lane_sum(sums[index]), scale)
                if lane() == 0:
                    rows.scores[first * ATTENTION_QUERIES + index] = total

    return score


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, _, _, _ = encoding
    score = define_score(encoding)
    add_split = define_add_split(encoding)

    def attend_rows(
        q: Floats,
        q_width: int,
        query_stride: int,
        tokens: int,
        heads: int,
        sharing: int,
        width: int,
        dim: int,
        tables: Longs,
        positions: Longs,
        values_offset: int,
        keys_offset: int,
        selected: Longs,
        limit: int,
        group: int,
        scale: float,
        partials: int,
        out: int,
        out_width: int,
        out_stride: int,
    ) -> None:
        """`block_x` is the token, and `block_y` counts its heads, of which `sharing` have one KV head.

        Past `limit`, it attends to `selected` alone.
        """
        queries = shared_floats(_QUERY_VALUES)
        rows = new_rows()
        token = block_x()
        kv_head, batch = div_mod(block_y(), ceil_div(sharing, ATTENTION_QUERIES))
        is_sparse = limit <= positions[token]
        listed = min(limit, positions[token] + 1)
        length = listed - (group - 1 - div_mod(positions[token] + 1, group)[1]) * is_sparse
        splits = splits_of_block(0, listed, partials)
        if splits[0] < splits[1]:
            column, row = div_mod(thread(), ATTENTION_QUERIES)
            member = batch * ATTENTION_QUERIES + row
            head = kv_head * sharing + min(member, sharing - 1)
            for index in range(column, width, ATTENTION_THREADS // ATTENTION_QUERIES):
                queries[index * ATTENTION_QUERIES + row] = q[token * q_width + head * query_stride + index]
            if column == 0:
                target = out + 4 * (token * out_width + head * out_stride)
                if partials:
                    target = partial_at(partials, block_z(), tokens * heads, token * heads + head, dim)
                begin_row(rows, row, length if member < sharing else 0, target)
        for split in range(splits[0], splits[1]):
            count = min(KV_SPLIT, length - split * KV_SPLIT)
            for index in range(thread(), KV_SPLIT, ATTENTION_THREADS):
                number = split * KV_SPLIT + min(index, count - 1)
                block, slot = locate(tables[token], selected[token * limit + number] if is_sparse else number)
                rows.values[index] = block + values_offset + (kv_head * KV_BLOCK + slot) * width * element_bytes
            cuda.syncthreads()
            score(rows, queries, count, keys_offset - values_offset, width, scale)
            add_split(rows, split, splits, count, dim, partials)

    kernel(attend_rows, f"{name}_attend_rows")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
