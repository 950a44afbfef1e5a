"""Filling a cache that has a row for each position, and scoring groups of positions by such rows."""

from colibri_kernels.common.layout import KV_BLOCK, LANES
from colibri_kernels.cuda.abi import SCORED_GROUPS, WARP
from colibri_kernels.cuda.native.instructions import ZERO, add, div_mod, divide, fma, to_float
from colibri_kernels.cuda.native.kv import KV_ENCODINGS, KVEncoding, locate
from colibri_kernels.cuda.native.language import Floats, Longs, Words, kernel
from colibri_kernels.cuda.native.maths import lane, lane_sum, maximum, order_key, padded, read_or_zero
from colibri_kernels.cuda.native.memory import at, block_x, block_y, thread


def _define(encoding: KVEncoding) -> None:
    name, element_bytes, read, _, write = encoding

    def append_rows(x: Floats, width: int, dim: int, group: int, tables: Longs, positions: Longs, offset: int) -> None:
        """`block_x` is the token, and `block_y` the head."""
        if div_mod(positions[block_x()] + 1, group)[1]:
            return
        block, slot = locate(tables[block_x()], positions[block_x()])
        row = block + offset + (block_y() * KV_BLOCK + slot) * padded(dim) * element_bytes
        for column in range(thread(), padded(dim), WARP):
            write(row, column, read_or_zero(at(x, block_x() * width + block_y() * dim), column, dim))

    def average_rows(group: int, tables: Longs, positions: Longs, offset: int, out: Floats, width: int) -> None:
        block, slot = locate(tables[block_x()], positions[block_x()])
        members = 0 if div_mod(slot + 1, group)[1] else group
        for column in range(thread(), width, WARP):
            total = ZERO
            for member in range(slot + 1 - members, slot + 1):
                total = add(total, read(block + offset, member * width + column))
            out[block_x() * width + column] = divide(total, to_float(group))

    def score_groups(
        queries: Floats,
        width: int,
        heads: int,
        dim: int,
        group: int,
        tables: Longs,
        positions: Longs,
        offset: int,
        limit: int,
        first_token: int,
        keys: Words,
        capacity: int,
    ) -> None:
        """A half warp takes each group."""
        token = first_token + block_x()
        count = div_mod(positions[token] + 1, group)[0]
        if positions[token] < limit or block_y() * SCORED_GROUPS >= count:
            return
        number = block_y() * SCORED_GROUPS + div_mod(thread(), LANES)[0]
        block, slot = locate(tables[token], min(number + 1, count) * group - 1)
        row = block + offset + slot * padded(dim) * element_bytes
        total = ZERO
        for head in range(heads):
            product = ZERO
            for first in range(0, dim, LANES):
                column = first + lane()
                product = fma(queries[token * width + head * dim + column], read(row, column), product)
            total = add(total, maximum(lane_sum(product), ZERO))
        if lane() == 0 and number < count:
            keys[block_x() * capacity + number] = order_key(total)

    for function in (append_rows, average_rows, score_groups):
        kernel(function, f"{name}_{function.__name__}", "sparse")


for _encoding in KV_ENCODINGS:
    _define(_encoding)
