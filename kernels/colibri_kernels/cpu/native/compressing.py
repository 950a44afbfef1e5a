"""Pooling groups of positions into one row each, storing those rows, and scoring them."""

from collections.abc import Callable

import numpy as np

from colibri_kernels.common.layout import (
    LANES,
    MAX_INDEX_VALUES,
    MAX_KEY_DIM,
    PANEL,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.heaps import candidate_of, empty, offer
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.maths import compressed_row_at, padded, row_at
from colibri_kernels.cpu.native.memory import address_of, float_scratch, load, store
from colibri_kernels.cpu.native.pooling import pool
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    lane_sum,
    maximum,
    prefetch,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f16,
    write_f32,
)

_VECTOR_BYTES = 4 * LANES
_MEAN_BYTES = 3 * _VECTOR_BYTES
_KEYS = BACKEND.attention_rows  # that share each read of the queries
_KEY_VALUES = _KEYS * MAX_KEY_DIM
_TOTALS = _KEYS * LANES


@helper
def _continue_mean(source: int, is_empty: bool, target: int, gate: Floats, value: Floats) -> Floats:
    """Add a member to the mean whose state is at `source`, leave its state at `target`, and return the mean."""
    lanes = 0 if is_empty else LANES
    highest, exp_sum = read_f32(source, lanes), read_f32(source + _VECTOR_BYTES, lanes)
    highest, exp_sum, total = pool(highest, exp_sum, read_f32(source + 2 * _VECTOR_BYTES, lanes), gate, value)
    write_f32(target, LANES, highest)
    write_f32(target + _VECTOR_BYTES, LANES, exp_sum)
    write_f32(target + 2 * _VECTOR_BYTES, LANES, total)
    return total / exp_sum


@helper
def _member(row: Floats1D, biases: Floats1D, column: int, count: int) -> tuple[Floats, Floats]:
    """A token's gate and value."""
    gate = read_f32(address_of(row, len(row) // 2 + column), count) + read_f32(address_of(biases, column), count)
    return gate, read_f32(address_of(row, column), count)


@kernel
def compress(
    start: int,
    stop: int,
    x: Floats2D,
    dim: int,
    biases: Floats2D,
    overlaps: int,
    positions: Ints1D,
    sources: Ints1D,
    targets: Ints1D,
    offset: int,
    out: Floats2D,
) -> None:
    """A work item is a vector of columns. Its state is the mean of this group, and then any of the next."""
    for token in range(len(x)):
        place = positions[token] % len(biases)
        for item in range(start, stop):
            column = item * LANES
            within = offset + item * (1 + overlaps) * _MEAN_BYTES
            source, target = sources[token] + within, targets[token] + within
            own = source + (place == 0) * overlaps * _MEAN_BYTES  # a group starts with what the last one gave it
            gate, value = _member(x[token], biases[place], overlaps * dim + column, dim - column)
            mean = _continue_mean(own, place == 0 and not overlaps, target, gate, value)
            store(out[token], column, mean if place == len(biases) - 1 else splat(0.0))
            if overlaps:
                gate, value = _member(x[token], biases[place], column, dim - column)
                _continue_mean(source + _MEAN_BYTES, place == 0, target + _MEAN_BYTES, gate, value)


@helper
def _transpose(query: Floats1D, heads: int, dim: int, out: Floats1D) -> None:
    """To [panel of heads, column, head], so that each lane of a product is a head."""
    for head in range(padded(heads)):
        first = head // PANEL * dim * PANEL + head % PANEL
        for column in range(dim):
            out[np.uint64(first + column * PANEL)] = query[np.uint64(head * dim + column)] if head < heads else 0.0


@helper
def _score(queries: Floats1D, weights: Floats1D, heads: int, dim: int, keys: Floats1D, totals: Floats1D) -> None:
    """`totals` gets a vector for each key, whose lanes add up to its score."""
    sums = float_registers()
    for key in range(_KEYS):
        store(totals, key * LANES, splat(0.0))
    for first in range(0, heads, PANEL):
        for index in range(2 * _KEYS):
            sums[index] = splat(0.0)
        for column in range(dim):
            for index in range(2 * _KEYS):
                query = load(queries, first * dim + column * PANEL + index % 2 * LANES)
                sums[index] = fma(query, repeat_f32(address_of(keys, index // 2 * MAX_KEY_DIM + column)), sums[index])
        for index in range(2 * _KEYS):
            weight = load(weights, first + index % 2 * LANES)
            total = fma(weight, maximum(sums[index], splat(0.0)), load(totals, index // 2 * LANES))
            store(totals, index // 2 * LANES, total)


def _define(
    prefix: str, element_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    def pool_rows(
        start: int,
        stop: int,
        biases: Floats2D,
        tables: Ints1D,
        positions: Ints1D,
        values_offset: int,
        gates_offset: int,
        out: Floats2D,
    ) -> None:
        ratio = len(biases)
        for token in range(start, stop):
            members = 0 if (positions[token] + 1) % ratio else ratio
            for column in range(0, out.shape[1], LANES):
                highest = exp_sum = total = splat(0.0)
                for member in range(members):
                    position = positions[token] + 1 - ratio + member
                    at = row_at(tables[token], position, column * element_bytes, out.shape[1] * element_bytes)
                    gate = read(at + gates_offset, LANES) + load(biases[member], column)
                    highest, exp_sum, total = pool(highest, exp_sum, total, gate, read(at + values_offset, LANES))
                store(out[token], column, total / exp_sum if members else total)

    def append_compressed(
        start: int, stop: int, x: Floats2D, dim: int, ratio: int, tables: Ints1D, positions: Ints1D, offset: int
    ) -> None:
        for token in range(start, stop):
            if (positions[token] + 1) % ratio == 0:
                row = compressed_row_at(
                    tables[token], positions[token] // ratio, ratio, offset, padded(dim) * element_bytes
                )
                for column in range(0, padded(dim), LANES):
                    write(row + column * element_bytes, LANES, read_f32(address_of(x[token], column), dim - column))

    def score_compressed(
        start: int,
        stop: int,
        queries: Floats2D,
        weights: Floats2D,
        heads: int,
        dim: int,
        ratio: int,
        tables: Ints1D,
        positions: Ints1D,
        offset: int,
        heaps: Ints2D,
    ) -> None:
        """A work item is one part of one token's groups, and fills one heap."""
        transposed = float_scratch(MAX_INDEX_VALUES)
        keys = float_scratch(_KEY_VALUES)
        totals = float_scratch(_TOTALS)
        parts = len(heaps) // len(positions)
        row_bytes = padded(dim) * element_bytes
        for item in range(start, stop):
            token, part = item // parts, item % parts
            count = (positions[token] + 1) // ratio
            if count <= heaps.shape[1]:
                continue
            empty(heaps[item])
            _transpose(queries[token], heads, dim, transposed)
            end = count * (part + 1) // parts
            for first in range(count * part // parts, end, _KEYS):
                for key in range(min(_KEYS, end - first)):
                    row = compressed_row_at(tables[token], first + key, ratio, offset, row_bytes)
                    # Blocks lie too far apart for the CPU to see the next one coming.
                    ahead = compressed_row_at(
                        tables[token], min(first + key + 2 * _KEYS, end - 1), ratio, offset, row_bytes
                    )
                    for column in range(0, dim, LANES):
                        prefetch(ahead + column * element_bytes)
                        store(keys, key * MAX_KEY_DIM + column, read(row + column * element_bytes, LANES))
                _score(transposed, weights[token], heads, dim, keys, totals)
                for key in range(min(_KEYS, end - first)):
                    score = np.float32(lane_sum(load(totals, key * LANES)))
                    offer(heaps[item], candidate_of(int(score.view(np.int32)), first + key))

    for function in (pool_rows, append_compressed, score_compressed):
        kernel(function, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
