"""Attention over a sliding window and compressed rows. All heads share each row, as both key and value."""

from collections.abc import Callable

from colibri_kernels.common.layout import (
    KV_SPLIT,
    LANES,
    MAX_HEAD_DIM,
    MAX_ITEM_HEADS,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.language import Floats, kernel
from colibri_kernels.cpu.native.maths import ceil_div, compressed_row_at, padded, row_at
from colibri_kernels.cpu.native.memory import address_of, float_scratch, int_scratch, store
from colibri_kernels.cpu.native.row_splits import BLOCK_HEADS, RESULTS, STATES, define_add_split
from colibri_kernels.cpu.native.simd import read_f16, read_f32
from colibri_kernels.cpu.native.softmax import begin, begin_at_sink, finish


def _define(prefix: str, element_bytes: int, read: Callable[[int, int], Floats]) -> None:
    add_split = define_add_split(element_bytes, read)

    def attend_compressed(
        start: int,
        stop: int,
        q: Floats2D,
        heads: int,
        item_heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        recent_offset: int,
        window: int,
        compressed_offset: int,
        ratio: int,
        selected: Ints2D,
        sinks: Floats1D,
        scale: float,
        out: Floats2D,
    ) -> None:
        """A work item is up to `item_heads` queries of one token. `selected` lists every position of its groups."""
        padded_queries = float_scratch(RESULTS)
        results = float_scratch(RESULTS)
        states = float_scratch(STATES)
        queries = int_scratch(MAX_ITEM_HEADS)
        keys = int_scratch(KV_SPLIT)
        batches = ceil_div(heads, item_heads)
        row_bytes = padded(dim) * element_bytes
        for item in range(start, stop):
            token, first = item // batches, item % batches * item_heads
            rows = min(item_heads, heads - first)
            seen = positions[token] + 1
            is_sparse = 0 < selected.shape[1] < seen
            recent = min(window, seen)
            count = recent + ((selected.shape[1] if is_sparse else seen) // ratio if ratio else 0)
            for row in range(ceil_div(rows, BLOCK_HEADS) * BLOCK_HEADS):
                head = first + min(row, rows - 1)
                queries[row] = address_of(padded_queries, row * MAX_HEAD_DIM)
                for column in range(0, padded(dim), LANES):
                    query = read_f32(address_of(q[token], head * dim + column), dim - column)
                    store(padded_queries, row * MAX_HEAD_DIM + column, query)
                begin(results, states, row, dim)
                begin_at_sink(states, row, sinks[head])
            for split in range(0, count, KV_SPLIT):
                length = min(KV_SPLIT, count - split)
                for slot in range(ceil_div(length, BLOCK_HEADS) * BLOCK_HEADS):
                    number = min(split + slot, count - 1) - recent
                    if number < 0:
                        keys[slot] = row_at(tables[token], seen + number, recent_offset, row_bytes)
                    else:
                        group = selected[token, number * ratio] // ratio if is_sparse else number
                        keys[slot] = compressed_row_at(tables[token], group, ratio, compressed_offset, row_bytes)
                add_split(queries, rows, keys, keys, length, padded(dim), dim, scale, results, states)
            for row in range(rows):
                finish(results, states, row, dim, address_of(out[token], (first + row) * dim))

    kernel(attend_compressed, prefix)


_define("f16_", 2, read_f16)
_define("f32_", 4, read_f32)
