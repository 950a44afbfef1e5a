"""The products that the tiled encodings share. `quant/kinds.py` describes a tile.

A strip is half a panel: 16 rows, one in each lane. A step is four columns. A K block is as many groups of columns as
are multiplied in one go.
"""

from collections.abc import Callable
from typing import NamedTuple

from colibri_kernels.common.layout import (
    ADDRESS,
    COLUMNS,
    GROUP,
    GROUP_BYTES,
    GROUP_OFFSET_AT,
    GROUP_SCALE_AT,
    LANES,
    MATRIX_WORDS,
    Ints1D,
)
from colibri_kernels.cpu.native.language import BACKEND, Bytes, Floats, Ints, helper, routine
from colibri_kernels.cpu.native.maths import ceil_div, padded
from colibri_kernels.cpu.native.memory import address_of, int_scratch, ints_at
from colibri_kernels.cpu.native.pairs import MULTIPLIES_PAIRS, add_pairs, pair_codes
from colibri_kernels.cpu.native.simd import (
    PREFETCH_BYTES,
    float_registers,
    fma,
    in_order,
    int_registers,
    integer_dot,
    prefetch,
    read_bytes,
    read_f16,
    read_f32,
    repeat_f32,
    repeat_i32,
    splat,
    to_floats,
    write_bytes,
    write_f32,
)
from colibri_kernels.quant.encodings import INT8_TILE_BYTES
from colibri_kernels.quant.kinds import SCALE_BYTES

STEPS = GROUP // 4
BLOCK_STRIPS, BLOCK_TOKENS = BACKEND.product_strips, BACKEND.product_tokens
# From so many tokens on, codes are first spread into bytes, for as many groups at a time as the L1 cache holds.
WORTH_UNPACKING, K_BLOCK = 20, 16
_UNPACKED_WORDS = K_BLOCK * INT8_TILE_BYTES // 8

KBlock = tuple[int, int, int]  # where a row of activations has its codes, the groups already done, and those to do


class Tiling(NamedTuple):
    name: str
    tile_bytes: int
    dot: str  # see integer_dot
    read_step: Callable[[int, int, int], Bytes]  # tile, step, strip
    read_codes: Callable[[int, int, int], Ints]  # tile, row, and the first of 16 columns
    write_code: Callable[[int, int, int, int], None]  # tile, row, column and code, in order of columns
    nearest: Callable[[Floats], Floats]  # from weights divided by their scale to codes
    choose_scale: Callable[[Floats, Floats, Floats, Floats], float]  # a group's halves, and their columns' importance


def _micro_kernel(
    tile_bytes: int, read_step: Callable[[int, int, int], Bytes], dot: str, is_paired: bool = False
) -> Callable[..., None]:
    begin, add, end = integer_dot(dot)

    @helper
    def multiply_block(
        tile: int,
        k_block: KBlock,
        first: int,
        strips: int,
        inputs: Ints1D,
        tokens: int,
        ahead: int,
        out: int,
        stride: int,
    ) -> None:
        codes_at, done, groups = k_block
        totals = float_registers()
        sums = int_registers()
        for index in range(tokens * strips):
            target = out + index // strips * stride + (first + index % strips) * 4 * LANES
            totals[index] = read_f32(target, LANES) if done else splat(0.0)
        for number in range(done, done + groups):
            group = codes_at + number * GROUP_BYTES
            for line in range(0, tile_bytes if tokens == 1 else 128, 64):
                prefetch(ahead + line)
            for index in range(tokens * strips):
                sums[index] = begin(repeat_i32(inputs[index // strips] + group + GROUP_OFFSET_AT))
            if is_paired:
                add_pairs(sums, tile + first * 4 * LANES, GROUP, inputs, tokens, group)
            else:
                for step in range(STEPS):
                    for index in range(tokens * strips):
                        x = repeat_i32(inputs[index // strips] + group + 4 * step)
                        sums[index] = in_order(add(sums[index], read_step(tile, step, first + index % strips), x))
            for index in range(tokens * strips):
                x_at = inputs[index // strips] + group
                scales = read_f16(tile + tile_bytes - SCALE_BYTES + (first + index % strips) * 2 * LANES, LANES)
                int_sums = to_floats(end(sums[index], repeat_i32(x_at + GROUP_OFFSET_AT)))
                totals[index] = fma(int_sums, scales * repeat_f32(x_at + GROUP_SCALE_AT), totals[index])
            tile, ahead = tile + tile_bytes, ahead + tile_bytes
        for index in range(tokens * strips):
            write_f32(out + index // strips * stride + (first + index % strips) * 4 * LANES, LANES, totals[index])

    return multiply_block


@helper
def read_byte_step(tile: int, step: int, strip: int) -> Bytes:
    return read_bytes(tile + step * 128 + strip * 64)


def define_product(tiling: Tiling) -> None:
    tile_bytes = tiling.tile_bytes
    read_step = tiling.read_step
    gains_by_unpacking = tiling.tile_bytes < INT8_TILE_BYTES or MULTIPLIES_PAIRS
    multiply_block = _micro_kernel(tile_bytes, read_step, tiling.dot)
    multiply_unpacked = _micro_kernel(INT8_TILE_BYTES, read_byte_step, tiling.dot, MULTIPLIES_PAIRS)

    @helper
    def unpack_and_multiply(
        tiles: int, codes_at: int, groups: int, inputs: int, tokens: int, out: int, stride: int
    ) -> None:
        unpacked = address_of(int_scratch(_UNPACKED_WORDS), 0)
        for done in range(0, groups, K_BLOCK):
            k_block = (codes_at, done, min(K_BLOCK, groups - done))
            for number in range(k_block[2]):
                tile = tiles + (done + number) * tile_bytes
                target = unpacked + number * INT8_TILE_BYTES
                for index in range(2 * STEPS):
                    write_bytes(target + 64 * index, read_step(tile, index // 2, index % 2))
                write_bytes(target + INT8_TILE_BYTES - SCALE_BYTES, read_bytes(tile + tile_bytes - SCALE_BYTES))
                if MULTIPLIES_PAIRS:
                    pair_codes(target)
            for token in range(0, tokens, BLOCK_TOKENS):
                ahead = tiles + (done + k_block[2]) * tile_bytes + token // BLOCK_TOKENS * 128 % INT8_TILE_BYTES
                block_inputs = ints_at(inputs + 8 * token, BLOCK_TOKENS)
                for first in range(0, 2, BLOCK_STRIPS):
                    multiply_unpacked(
                        unpacked,
                        k_block,
                        first,
                        BLOCK_STRIPS,
                        block_inputs,
                        BLOCK_TOKENS,
                        ahead,
                        out + token * stride,
                        stride,
                    )

    def product(matrix: int, base: int, panel: int, inputs: int, tokens: int, out: int, out_stride: int) -> None:
        descriptor = ints_at(matrix, MATRIX_WORDS)
        codes_at = 4 * padded(descriptor[COLUMNS])
        groups = ceil_div(descriptor[COLUMNS], GROUP)
        tiles = base + descriptor[ADDRESS] + panel * groups * tile_bytes
        blocked_tokens = tokens - tokens % BLOCK_TOKENS
        for token in range(blocked_tokens, tokens):
            one = ints_at(inputs + 8 * token, 1)
            target = out + token * out_stride
            multiply_block(tiles, (codes_at, 0, groups), 0, 2, one, 1, tiles + PREFETCH_BYTES, target, out_stride)
        if gains_by_unpacking and tokens >= WORTH_UNPACKING:
            unpack_and_multiply(tiles, codes_at, groups, inputs, blocked_tokens, out, out_stride)
            return
        for token in range(0, blocked_tokens, BLOCK_TOKENS):
            # Each pass over this panel fetches two more lines of each tile of the next.
            ahead = tiles + groups * tile_bytes + token // BLOCK_TOKENS * 128 % tile_bytes
            block_inputs = ints_at(inputs + 8 * token, BLOCK_TOKENS)
            target = out + token * out_stride
            for first in range(0, 2, BLOCK_STRIPS):
                multiply_block(
                    tiles,
                    (codes_at, 0, groups),
                    first,
                    BLOCK_STRIPS,
                    block_inputs,
                    BLOCK_TOKENS,
                    ahead,
                    target,
                    out_stride,
                )

    routine(product, f"{tiling.name}_")
