"""Attention over a sliding window and compressed rows. `block_x` is the token, and `block_y` counts its heads."""

from numba import cuda

from colibri_kernels.common.layout import KV_SPLIT, MAX_HEAD_DIM
from colibri_kernels.cuda.abi import ATTENTION_QUERIES, ATTENTION_THREADS
from colibri_kernels.cuda.native.instructions import div_mod
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate, locate_group
from colibri_kernels.cuda.native.language import Floats, Longs, kernel
from colibri_kernels.cuda.native.maths import padded, read_or_zero
from colibri_kernels.cuda.native.memory import at, block_x, block_y, block_z, shared_floats, thread
from colibri_kernels.cuda.native.row_attention import define_score
from colibri_kernels.cuda.native.softmax import (
    begin_at_sink,
    begin_row,
    define_add_split,
    new_rows,
    partial_at,
    splits_of_block,
)

_QUERY_VALUES = MAX_HEAD_DIM * ATTENTION_QUERIES


def _define(encoding: KVEncoding) -> None:
    element_bytes = encoding.element_bytes
    score = define_score(encoding)
    add_split = define_add_split(encoding)

    def attend_compressed(
        q: Floats,
        width: int,
        tokens: int,
        heads: int,
        dim: int,
        tables: Longs,
        positions: Longs,
        recent_offset: int,
        window: int,
        compressed_offset: int,
        ratio: int,
        selected: Longs,
        limit: int,
        sinks: Floats,
        scale: float,
        partials: int,
        last_rows: Longs,
        out: int,
        out_width: int,
    ) -> None:
        """`last_rows` gets the number of each token's last row, which `merge_splits` takes for its position."""
        queries = shared_floats(_QUERY_VALUES)
        rows = new_rows()
        token = block_x()
        seen = positions[token] + 1
        recent = min(window, seen)
        length = recent + (div_mod(min(limit, seen), ratio)[0] if ratio else 0)
        if thread() + block_y() + block_z() == 0:
            last_rows[token] = length - 1
        splits = splits_of_block(0, length, partials)
        if splits[0] < splits[1]:
            column, row = div_mod(thread(), ATTENTION_QUERIES)
            member = block_y() * ATTENTION_QUERIES + row
            head = min(member, heads - 1)
            for index in range(column, padded(dim), ATTENTION_THREADS // ATTENTION_QUERIES):
                queries[index * ATTENTION_QUERIES + row] = read_or_zero(at(q, token * width + head * dim), index, dim)
            if column == 0:
                target = out + 4 * (token * out_width + head * dim)
                if partials:
                    target = partial_at(partials, block_z(), tokens * heads, token * heads + head, dim)
                begin_row(rows, row, length if member < heads else 0, target)
                if not partials:
                    begin_at_sink(rows, row, sinks[head])
        for split in range(splits[0], splits[1]):
            count = min(KV_SPLIT, length - split * KV_SPLIT)
            for index in range(thread(), KV_SPLIT, ATTENTION_THREADS):
                number = split * KV_SPLIT + min(index, count - 1) - recent
                if number < 0:
                    block, slot = locate(tables[token], seen + number)
                else:
                    group = div_mod(selected[token * limit + number * ratio], ratio)[0] if limit < seen else number
                    block, slot = locate_group(tables[token], group, ratio)
                offset = recent_offset if number < 0 else compressed_offset
                rows.values[index] = block + offset + slot * padded(dim) * element_bytes
            cuda.syncthreads()
            score(rows, queries, count, 0, padded(dim), scale)
            add_split(rows, split, splits, count, dim, partials)

    kernel(attend_compressed, f"{encoding.name}_attend_compressed", "compressed")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
