"""One split of attention, over rows that may lie anywhere in the cache."""

from collections.abc import Callable

from colibri_kernels.common.layout import KV_SPLIT, LANES, MAX_HEAD_DIM, MAX_ITEM_HEADS, Floats1D, Ints1D
from colibri_kernels.cpu.native.language import BACKEND, Floats, helper
from colibri_kernels.cpu.native.maths import ceil_div
from colibri_kernels.cpu.native.memory import address_of, float_scratch
from colibri_kernels.cpu.native.simd import float_registers, fma, lane_sum, read_f32, repeat_f32, splat
from colibri_kernels.cpu.native.softmax import STATE, merge, softmax_split

BLOCK_HEADS = 2 * BACKEND.product_strips  # heads that are computed together, against as many positions or vectors
RESULTS = MAX_ITEM_HEADS * MAX_HEAD_DIM
STATES = MAX_ITEM_HEADS * STATE
_SUMS = BLOCK_HEADS * BLOCK_HEADS
_SCORES = MAX_ITEM_HEADS * KV_SPLIT


def define_add_split(element_bytes: int, read: Callable[[int, int], Floats]) -> Callable[..., None]:
    @helper
    def score(queries: Ints1D, head: int, keys: Ints1D, slot: int, width: int, scale: float, scores: Floats1D) -> None:
        """A block of heads against a block of positions. A key's padding is 0, so a query needs none."""
        sums = float_registers()
        for index in range(_SUMS):
            sums[index] = splat(0.0)
        for column in range(0, width, LANES):
            for index in range(_SUMS):
                key = read(keys[slot + index % BLOCK_HEADS] + column * element_bytes, LANES)
                sums[index] = fma(read_f32(queries[head + index // BLOCK_HEADS] + 4 * column, LANES), key, sums[index])
        for index in range(_SUMS):
            scores[(head + index // BLOCK_HEADS) * KV_SPLIT + slot + index % BLOCK_HEADS] = (
                lane_sum(sums[index]) * scale
            )

    @helper
    def add_values(sums: list[Floats], weights: int, values: Ints1D, length: int, column: int, last: int) -> None:
        for index in range(_SUMS):
            sums[index] = splat(0.0)
        for slot in range(length):
            for index in range(_SUMS):
                value = read(values[slot] + min(column + index % BLOCK_HEADS * LANES, last) * element_bytes, LANES)
                sums[index] = fma(
                    repeat_f32(weights + 4 * (index // BLOCK_HEADS * KV_SPLIT + slot)), value, sums[index]
                )

    @helper
    def add_split(
        queries: Ints1D,
        rows: int,
        keys: Ints1D,
        values: Ints1D,
        length: int,
        width: int,
        dim: int,
        scale: float,
        results: Floats1D,
        states: Floats1D,
    ) -> None:
        """The lists of addresses go on past `rows` and `length`, to whole blocks of `BLOCK_HEADS`."""
        scores = float_scratch(_SCORES)
        sums = float_registers()
        # Heads are the inner loops, so that each row comes from memory once.
        for slot in range(0, length, BLOCK_HEADS):
            for head in range(0, rows, BLOCK_HEADS):
                score(queries, head, keys, slot, width, scale, scores)
        for row in range(ceil_div(rows, BLOCK_HEADS) * BLOCK_HEADS):
            softmax_split(scores, states, row, length, length)
        for column in range(0, dim, BLOCK_HEADS * LANES):
            for head in range(0, rows, BLOCK_HEADS):
                add_values(sums, address_of(scores, head * KV_SPLIT), values, length, column, width - LANES)
                for index in range(_SUMS):
                    target = column + index % BLOCK_HEADS * LANES
                    merge(results, states, head + index // BLOCK_HEADS, target, sums[index])

    return add_split
