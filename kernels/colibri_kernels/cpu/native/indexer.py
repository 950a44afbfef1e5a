"""Choosing the positions that a token attends to, by a cheap score over short keys of their own."""

from collections.abc import Callable

from colibri_kernels.common.layout import KV_BLOCK, LANES, Floats1D, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.heaps import candidate_of, empty, number_of, offer, sift_down
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper, kernel
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, float_scratch, i32s_at, ints_at, store
from colibri_kernels.cpu.native.simd import (
    float_registers,
    fma,
    maximum,
    read_f16,
    read_f32,
    repeat_f32,
    splat,
    write_f16,
    write_f32,
)

BLOCK_HEADS = BACKEND.attention_rows  # that share each read of the keys


@kernel
def select_positions(start: int, stop: int, heaps: Ints2D, positions: Ints1D, group: int, selected: Ints2D) -> None:
    """Merge each token's heaps, and list in order the winning groups' positions, and those of its unfinished group."""
    parts = len(heaps) // len(positions)
    count = heaps.shape[1]
    for token in range(start, stop):
        if positions[token] >= selected.shape[1]:
            best = heaps[token * parts]
            for part in range(1, parts):
                for candidate in heaps[token * parts + part]:
                    offer(best, candidate)
            for index in range(count - 1, -1, -1):
                sift_down(best, count, index, number_of(best[index]))
            for index in range(count):
                for member in range(group):
                    selected[token, index * group + member] = best[0] * group + member
                sift_down(best, count - index - 1, 0, best[count - index - 1])
            for member in range(group - 1):
                selected[token, count * group + member] = (positions[token] + 1) // group * group + member


def _define(
    prefix: str, element_bytes: int, read: Callable[[int, int], Floats], write: Callable[[int, int, Floats], None]
) -> None:
    def append_index(
        start: int, stop: int, keys: Floats2D, dim: int, tables: Ints1D, positions: Ints1D, layer_offset: int
    ) -> None:
        """In a block, keys lie as [dimension, position]."""
        for token in range(start, stop):
            block = positions[token] // KV_BLOCK
            slot = positions[token] % KV_BLOCK
            target = ints_at(tables[token], block + 1)[block] + layer_offset + slot * element_bytes
            for column in range(dim):
                write(target + column * KV_BLOCK * element_bytes, 1, splat(keys[token, column]))

    @helper
    def score(queries: int, weights: Floats1D, heads: int, dim: int, keys: int, scores: Floats1D) -> None:
        totals, sums = float_registers(), float_registers()
        totals[0] = totals[1] = splat(0.0)
        for first in range(0, heads, BLOCK_HEADS):
            for index in range(2 * BLOCK_HEADS):
                sums[index] = splat(0.0)
            for column in range(dim):
                for index in range(2 * BLOCK_HEADS):
                    query = repeat_f32(queries + 4 * (min(first + index // 2, heads - 1) * dim + column))
                    key = read(keys + (column * KV_BLOCK + index % 2 * LANES) * element_bytes, LANES)
                    sums[index] = fma(query, key, sums[index])
            for index in range(2 * BLOCK_HEADS):
                if first + index // 2 < heads:
                    weight = splat(weights[first + index // 2])
                    totals[index % 2] = fma(weight, maximum(sums[index], splat(0.0)), totals[index % 2])
        store(scores, 0, totals[0])
        store(scores, LANES, totals[1])

    def score_positions(
        start: int,
        stop: int,
        queries: Floats2D,
        weights: Floats2D,
        heads: int,
        dim: int,
        tables: Ints1D,
        positions: Ints1D,
        layer_offset: int,
        heaps: Ints2D,
    ) -> None:
        """A work item is one part of one token's positions, and fills one heap."""
        scores = float_scratch(KV_BLOCK)
        parts = len(heaps) // len(positions)
        for item in range(start, stop):
            token = item // parts
            part = item % parts
            heap = heaps[item]
            count = positions[token] + 1
            if count > len(heap):
                blocks = ints_at(tables[token], ceil_div(count, KV_BLOCK))
                bits = i32s_at(address_of(scores, 0), KV_BLOCK)
                empty(heap)
                for block in range(len(blocks) * part // parts, len(blocks) * (part + 1) // parts):
                    score(address_of(queries, token), weights[token], heads, dim, blocks[block] + layer_offset, scores)
                    for slot in range(min(KV_BLOCK, count - block * KV_BLOCK)):
                        offer(heap, candidate_of(bits[slot], block * KV_BLOCK + slot))

    kernel(append_index, prefix)
    kernel(score_positions, prefix)


_define("f16_", 2, read_f16, write_f16)
_define("f32_", 4, read_f32, write_f32)
