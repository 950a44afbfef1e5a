"""Attention over a cache that has a row for each position, so that it can read any selection of them.

Latent attention has one KV head, whose row is both its key and, in its first columns, its value. Sparse grouped-query
attention has rows of keys and rows of values.
"""

from collections.abc import Callable

from colibri_kernels.common.layout import KV_BLOCK, KV_SPLIT, MAX_ITEM_HEADS, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import Floats, kernel
from colibri_kernels.cpu.native.maths import ceil_div, row_at
from colibri_kernels.cpu.native.memory import address_of, float_scratch, int_scratch
from colibri_kernels.cpu.native.row_splits import BLOCK_HEADS, RESULTS, STATES, define_add_split
from colibri_kernels.cpu.native.simd import read_f16, read_f32
from colibri_kernels.cpu.native.softmax import begin, finish, save_partial


def _define(prefix: str, element_bytes: int, read: Callable[[int, int], Floats]) -> None:
    add_split = define_add_split(element_bytes, read)

    def attend_rows(
        start: int,
        stop: int,
        q: Floats2D,
        query_stride: int,
        heads: int,
        kv_heads: int,
        item_heads: int,
        width: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        values_offset: int,
        keys_offset: int,
        selected: Ints2D,
        group: int,
        scale: float,
        partials: Floats2D,
        out: Floats2D,
        out_stride: int,
    ) -> None:
        """A work item is up to `item_heads` queries of one token and one KV head, and with split-KV at most one split.

        A row has `width` columns, and a value is its first `dim`. If `selected` has no columns, all positions so far
        are attended to.
        """
        results = float_scratch(RESULTS)
        states = float_scratch(STATES)
        queries = int_scratch(MAX_ITEM_HEADS)
        keys = int_scratch(KV_SPLIT)
        values = int_scratch(KV_SPLIT)
        sharing = heads // kv_heads
        batches = ceil_div(sharing, item_heads)
        parts = max(1, len(partials) // (len(q) * heads))
        limit = selected.shape[1]
        for item in range(start, stop):
            token, part = item // batches // kv_heads // parts, item // batches // kv_heads % parts
            kv_head = item // batches % kv_heads
            first = kv_head * sharing + item % batches * item_heads
            rows = min(item_heads, (kv_head + 1) * sharing - first)
            is_sparse = 0 < limit <= positions[token]
            listed = limit if is_sparse else positions[token] + 1
            count = listed - (group - 1 - (positions[token] + 1) % group) * is_sparse
            earliest = part * ceil_div(listed, KV_SPLIT) // parts
            latest = (part + 1) * ceil_div(listed, KV_SPLIT) // parts
            if earliest == latest:
                continue
            for row in range(ceil_div(rows, BLOCK_HEADS) * BLOCK_HEADS):
                queries[row] = address_of(q[token], (first + min(row, rows - 1)) * query_stride)
                begin(results, states, row, dim)
            head_offset = kv_head * KV_BLOCK * width * element_bytes
            for split in range(earliest * KV_SPLIT, latest * KV_SPLIT, KV_SPLIT):
                length = max(0, min(KV_SPLIT, count - split))
                for slot in range(ceil_div(length, BLOCK_HEADS) * BLOCK_HEADS):
                    number = min(split + slot, count - 1)
                    position = selected[token, number] if is_sparse else number
                    row_address = row_at(tables[token], position, head_offset, width * element_bytes)
                    keys[slot], values[slot] = row_address + keys_offset, row_address + values_offset
                add_split(queries, rows, keys, values, length, width, dim, scale, results, states)
            for row in range(rows):
                if len(partials):
                    save_partial(results, states, row, dim, partials[(earliest * len(q) + token) * heads + first + row])
                else:
                    finish(results, states, row, dim, address_of(out[token], (first + row) * out_stride))

    kernel(attend_rows, prefix)


_define("f16_", 2, read_f16)
_define("f32_", 4, read_f32)
