"""Filling a cache that has a row for each position, and scoring groups of positions by such rows."""

from collections.abc import Callable

import numpy as np

from colibri_kernels.common.layout import KV_BLOCK, LANES, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.heaps import candidate_of, empty, offer
from colibri_kernels.cpu.native.language import Floats, helper, kernel
from colibri_kernels.cpu.native.maths import padded, row_at
from colibri_kernels.cpu.native.memory import address_of, store
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    lane_sum,
    prefetch,
    read_f16,
    read_f32,
    splat,
    write_f16,
    write_f32,
)

_HEADS = 4  # that share each read of a key
_PREFETCH_GROUPS = 8  # The rows that are read lie too far apart for the CPU to see them coming.


def _define(
    prefix: str, element_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    def append_rows(
        start: int,
        stop: int,
        x: Floats2D,
        first: int,
        heads: int,
        dim: int,
        group: int,
        tables: Ints1D,
        positions: Ints1D,
        offset: int,
    ) -> None:
        row_bytes = padded(dim) * element_bytes
        for token in range(start, stop):
            if (positions[token] + 1) % group:
                continue
            for head in range(heads):
                source = address_of(x[token], first + head * dim)
                target = row_at(tables[token], positions[token], offset + head * KV_BLOCK * row_bytes, row_bytes)
                for column in range(0, padded(dim), LANES):
                    write(target + column * element_bytes, LANES, read_f32(source + 4 * column, dim - column))

    def average_rows(
        start: int, stop: int, group: int, tables: Ints1D, positions: Ints1D, offset: int, out: Floats2D
    ) -> None:
        """A group lies within one block."""
        row_bytes = out.shape[1] * element_bytes
        for token in range(start, stop):
            members = 0 if (positions[token] + 1) % group else group
            oldest = row_at(tables[token], positions[token] // group * group, offset, row_bytes)
            for column in range(0, out.shape[1], LANES):
                total = splat(0.0)
                for member in range(members):
                    total = total + read(oldest + member * row_bytes + column * element_bytes, LANES)
                store(out[token], column, total / splat(group))

    @helper
    def score(queries: int, heads: int, dim: int, key: int, ahead: int) -> float:
        sums = float_registers()
        total = np.float32(0)
        for first in range(0, heads, _HEADS):
            for index in range(_HEADS):
                sums[index] = splat(0.0)
            for column in range(0, dim, LANES):
                prefetch(ahead + column * element_bytes)
                values = read(key + column * element_bytes, LANES)
                for index in range(_HEADS):
                    query = queries + 4 * (min(first + index, heads - 1) * dim + column)
                    sums[index] = fma(read_f32(query, LANES), values, sums[index])
            for index in range(_HEADS):
                product = np.float32(lane_sum(sums[index]))
                total += product if product > 0 and first + index < heads else np.float32(0)
        return total  # type: ignore[return-value]

    def score_groups(
        start: int,
        stop: int,
        queries: Floats2D,
        heads: int,
        dim: int,
        group: int,
        tables: Ints1D,
        positions: Ints1D,
        offset: int,
        heaps: Ints2D,
    ) -> None:
        """A work item is one part of one token's groups, and fills one heap. A vector may be read past a query."""
        parts = len(heaps) // len(positions)
        row_bytes = padded(dim) * element_bytes
        for item in range(start, stop):
            token, part = item // parts, item % parts
            count = (positions[token] + 1) // group
            if count > heaps.shape[1]:
                empty(heaps[item])
                for number in range(count * part // parts, count * (part + 1) // parts):
                    key = row_at(tables[token], (number + 1) * group - 1, offset, row_bytes)
                    ahead = row_at(tables[token], min(number + _PREFETCH_GROUPS, count) * group - 1, offset, row_bytes)
                    value = np.float32(score(address_of(queries, token), heads, dim, key, ahead))
                    offer(heaps[item], candidate_of(int(value.view(np.int32)), number))

    for function in (append_rows, average_rows, score_groups):
        kernel(function, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
