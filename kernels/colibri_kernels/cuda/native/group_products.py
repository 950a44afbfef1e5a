"""Products for tiles and GGUF's blocks, in which a row's total takes its groups of 32 columns in order.

Only that chain of `fma` has an order. The integer sums are exact, so any thread or tensor core may make them.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from colibri_kernels.common.layout import GROUP
from colibri_kernels.cuda.abi import WARP
from colibri_kernels.cuda.native.instructions import (
    ZERO,
    as_float,
    div_mod,
    dot4,
    fma,
    mma_16,
    mma_32,
    multiply,
    subtract,
    to_float,
)
from colibri_kernels.cuda.native.language import FloatPair, FloatQuad, Floats, IntQuad, Longs, Words, device
from colibri_kernels.cuda.native.maths import (
    GROUP_WORDS,
    HALF_OFFSET_WORD,
    OFFSET_WORD,
    ROUNDER,
    ROUNDER_BITS,
    SCALE_WORD,
    ceil_div,
    quantised_groups,
)
from colibri_kernels.cuda.native.memory import (
    as_floats,
    at,
    block_x,
    float_registers,
    floats_at,
    read_float_quad,
    read_word_quad,
    shared_floats,
    shared_words,
    thread,
    word_registers,
)
from colibri_kernels.cuda.native.products import Tile, activations_at, matrix_of, matrix_row, write_result
from colibri_kernels.cuda.native.unpacking import UnpackGroup
from colibri_kernels.cuda.tuning import (
    MATRIX_K_BLOCK,
    MATRIX_ROWS,
    MATRIX_TOKENS,
    PRODUCT_THREADS,
    ROW_THREADS,
    VECTOR_K_BLOCK,
    VECTOR_ROWS,
)

_X_WORDS = VECTOR_K_BLOCK * GROUP_WORDS

# In shared memory, a group of a row or of a token is 8 words of codes and 4 floats. Rows are 4 words further apart
# than that, so that the 8 that a warp reads at once lie in different banks.
_STAGED_GROUP = 12
_STAGED_ROW = MATRIX_K_BLOCK * _STAGED_GROUP + 4
_STAGED_WEIGHTS = MATRIX_ROWS * _STAGED_ROW
_STAGED_TOKENS = MATRIX_TOKENS * _STAGED_ROW
_TOTALS = MATRIX_TOKENS // 2  # a warp has 16 rows of the tile


class Groups(NamedTuple):
    """What the products need to know of an encoding."""

    unpack: UnpackGroup
    sub_blocks: int  # in a group: 1 or 2
    has_minimum: bool
    is_tiled: bool


@device
def _scaled_offsets(group: Words, sub_blocks: int) -> FloatPair:
    """What each sub-block's minimum is multiplied by."""
    scale = as_float(group[SCALE_WORD])
    first = group[OFFSET_WORD] if sub_blocks == 1 else group[HALF_OFFSET_WORD]
    return multiply(to_float(first), scale), multiply(to_float(group[OFFSET_WORD] - first), scale)


def vector_product(encoding: Groups) -> Callable[[Tile], None]:
    """For one token. All threads work out the factors of a K block, and then a thread for each row runs the chain."""
    unpack, sub_blocks, has_minimum, is_tiled = encoding
    words = 8 // sub_blocks
    links = sub_blocks * (1 + has_minimum)  # of the chain, for each group
    pitch = 2 * links * VECTOR_ROWS + 1  # odd, so that neighbouring groups lie in different banks
    factor_count = VECTOR_K_BLOCK * pitch

    @device
    def write_factors(tile: Tile, row: int, group: int, x: Words, factors: Floats) -> None:
        codes = word_registers(8)
        scales = float_registers(4)
        unpack(tile.matrix, matrix_row(tile, row), group, codes, scales)
        offsets = _scaled_offsets(x, sub_blocks)
        for half in range(sub_blocks):
            int_sum = 0
            for word in range(words):
                int_sum = dot4(codes[half * words + word], x[half * words + word], int_sum)
            link = at(factors, half * (1 + has_minimum) * 2 * VECTOR_ROWS)
            link[0] = to_float(int_sum)
            link[VECTOR_ROWS] = multiply(scales[half], as_float(x[SCALE_WORD]))
            if has_minimum:
                link[2 * VECTOR_ROWS] = scales[2 + half]
                link[3 * VECTOR_ROWS] = offsets[1] if half else offsets[0]

    @device
    def multiply_tile(tile: Tile) -> None:
        x = shared_words(_X_WORDS)
        factors = shared_floats(factor_count)
        source = quantised_groups(floats_at(activations_at(tile, 0)), tile.matrix.columns)
        groups = ceil_div(tile.matrix.columns, GROUP)
        total = ZERO
        for first in range(0, groups, VECTOR_K_BLOCK):
            count = min(VECTOR_K_BLOCK, groups - first)
            for word in range(thread(), count * GROUP_WORDS, PRODUCT_THREADS):
                x[word] = source[first * GROUP_WORDS + word]
            cuda.syncthreads()
            for item in range(thread(), count * VECTOR_ROWS, PRODUCT_THREADS):
                # Neighbouring threads read neighbouring bytes: rows of a tile, or else groups of a row.
                if is_tiled:
                    group, row = div_mod(item, VECTOR_ROWS)
                else:
                    row, group = div_mod(item, count)
                write_factors(tile, row, first + group, at(x, group * GROUP_WORDS), at(factors, group * pitch + row))
            cuda.syncthreads()
            if thread() < VECTOR_ROWS:
                for group in range(count):
                    for link in range(links):
                        place = group * pitch + 2 * link * VECTOR_ROWS + thread()
                        total = fma(factors[place], factors[place + VECTOR_ROWS], total)
        if thread() < VECTOR_ROWS:
            write_result(tile, 0, thread(), total)

    return multiply_tile


# A warp multiplies 16 rows by 8 tokens at a time, in the layout of `mma`: the thread in lane 4i + j gets the sums of
# rows i and i + 8 with tokens 2j and 2j + 1. The sums start from ROUNDER_BITS, so that a subtraction makes them floats.
# `held` has the weights that this thread needs, and `x` is the group of the first of the 8 tokens.


@device
def _hold_fragments(held: Words, row: Words) -> None:
    for index in range(4):
        held[index] = row[(index & 1) * 8 * _STAGED_ROW + (index >> 1) * 4 + (thread() & 3)]


@device
def _sums_by_mma(held: Words, x: Words, half: int, sub_blocks: int) -> IntQuad:
    mine = at(x, (thread() >> 2 & 7) * _STAGED_ROW + (thread() & 3))
    if sub_blocks == 1:
        return mma_32(held[0], held[1], held[2], held[3], mine[0], mine[4], ROUNDER_BITS)
    return mma_16(held[2 * half], held[2 * half + 1], mine[4 * half], ROUNDER_BITS)


@device
def _hold_rows(held: Words, row: Words) -> None:
    for index in range(4):
        quad = read_word_quad(row, (index >> 1) * 8 * _STAGED_ROW + (index & 1) * 4)
        held[4 * index], held[4 * index + 1], held[4 * index + 2], held[4 * index + 3] = quad


@device
def _dot16(held: Words, x: IntQuad, total: int) -> int:
    return dot4(held[3], x[3], dot4(held[2], x[2], dot4(held[1], x[1], dot4(held[0], x[0], total))))


@device
def _sums_by_dp4a(held: Words, x: Words, half: int, sub_blocks: int) -> IntQuad:
    mine = at(x, 2 * (thread() & 3) * _STAGED_ROW)
    a = b = c = d = ROUNDER_BITS
    for step in range(2 // sub_blocks):
        word = 4 * (half + step)
        first = read_word_quad(mine, word)
        second = read_word_quad(mine, _STAGED_ROW + word)
        a, b = _dot16(at(held, word), first, a), _dot16(at(held, word), second, b)
        c, d = _dot16(at(held, 8 + word), first, c), _dot16(at(held, 8 + word), second, d)
    return a, b, c, d


@device
def _stage_tokens(tile: Tile, first: int, count: int, sub_blocks: int, staged: Words) -> None:
    for item in range(thread(), MATRIX_TOKENS * MATRIX_K_BLOCK, PRODUCT_THREADS):
        token, group = div_mod(item, MATRIX_K_BLOCK)
        if group < count and token < tile.tokens:
            groups = quantised_groups(floats_at(activations_at(tile, token)), tile.matrix.columns)
            source = at(groups, (first + group) * GROUP_WORDS)
            target = at(staged, token * _STAGED_ROW + group * _STAGED_GROUP)
            for word in range(SCALE_WORD + 1):
                target[word] = source[word]
            as_floats(target)[10], as_floats(target)[11] = _scaled_offsets(source, sub_blocks)


def matrix_product(encoding: Groups, has_tensor_cores: bool) -> Callable[[Tile], None]:
    """For many tokens. A K block of weights is unpacked once, into shared memory."""
    unpack, sub_blocks, has_minimum, is_tiled = encoding
    hold, sums_of = (_hold_fragments, _sums_by_mma) if has_tensor_cores else (_hold_rows, _sums_by_dp4a)

    @device
    def add_sub_block(int_sum: int, half: int, row: FloatQuad, token: FloatQuad, total: float) -> float:
        """`row` and `token` are their staged floats."""
        scale = multiply(row[1] if half else row[0], token[0])
        total = fma(subtract(as_float(int_sum), ROUNDER), scale, total)
        if has_minimum:
            total = fma(row[3] if half else row[2], token[3] if half else token[2], total)
        return total

    @device
    def add_group(tokens: int, weights: Words, x: Words, totals: Floats) -> None:
        held = word_registers(16)
        hold(held, weights)
        upper = read_float_quad(as_floats(weights), 8)
        lower = read_float_quad(as_floats(weights), 8 * _STAGED_ROW + 8)
        for eight in range(MATRIX_TOKENS // 8):
            if 8 * eight < tokens:
                group = at(x, 8 * eight * _STAGED_ROW)
                left = read_float_quad(as_floats(group), 2 * (thread() & 3) * _STAGED_ROW + 8)
                right = read_float_quad(as_floats(group), (2 * (thread() & 3) + 1) * _STAGED_ROW + 8)
                mine = at(totals, 4 * eight)
                for half in range(sub_blocks):
                    sums = sums_of(held, group, half, sub_blocks)
                    mine[0] = add_sub_block(sums[0], half, upper, left, mine[0])
                    mine[1] = add_sub_block(sums[1], half, upper, right, mine[1])
                    mine[2] = add_sub_block(sums[2], half, lower, left, mine[2])
                    mine[3] = add_sub_block(sums[3], half, lower, right, mine[3])

    @device
    def multiply_tile(tile: Tile) -> None:
        weights = shared_words(_STAGED_WEIGHTS)
        x = shared_words(_STAGED_TOKENS)
        totals = float_registers(_TOTALS)
        for index in range(_TOTALS):
            totals[index] = ZERO
        groups = ceil_div(tile.matrix.columns, GROUP)
        warp, lane = div_mod(thread(), WARP)
        own_row = 16 * warp + (lane >> 2)
        for first in range(0, groups, MATRIX_K_BLOCK):
            count = min(MATRIX_K_BLOCK, groups - first)
            for item in range(thread(), MATRIX_ROWS * MATRIX_K_BLOCK, PRODUCT_THREADS):
                if is_tiled:
                    group, row = div_mod(item, MATRIX_ROWS)
                else:
                    row, group = div_mod(item, MATRIX_K_BLOCK)
                if group < count:
                    target = at(weights, row * _STAGED_ROW + group * _STAGED_GROUP)
                    scales = as_floats(at(target, 8))
                    unpack(tile.matrix, matrix_row(tile, row), first + group, target, scales)
            _stage_tokens(tile, first, count, sub_blocks, x)
            cuda.syncthreads()
            for group in range(count if 16 * warp < tile.rows else 0):
                place = group * _STAGED_GROUP
                add_group(tile.tokens, at(weights, own_row * _STAGED_ROW + place), at(x, place), totals)
            cuda.syncthreads()
        for index in range(_TOTALS):
            token = 8 * (index >> 2) + 2 * (lane & 3) + (index & 1)
            write_result(tile, token, own_row + 4 * (index & 2), totals[index])

    return multiply_tile


def row_decoder(encoding: Groups) -> Callable[..., None]:
    unpack, sub_blocks, has_minimum, _ = encoding

    def decode_rows(part: Longs, rows: Longs, gain: float, out: Floats, width: int) -> None:
        """Row `block_x` of `out` gets the matrix's row `rows[block_x]`, times `gain`. A thread takes a group."""
        codes = word_registers(8)
        factors = float_registers(4)
        matrix = matrix_of(part, 0)
        for group in range(thread(), ceil_div(matrix.columns, GROUP), ROW_THREADS):
            unpack(matrix, rows[block_x()], group, codes, factors)
            for column in range(GROUP):
                half = column * sub_blocks // GROUP
                value = multiply(factors[half], to_float(dot4(codes[column >> 2], 1 << 8 * (column & 3), 0)))
                if has_minimum:
                    value = subtract(value, multiply(factors[2 + half], 8.0))
                out[block_x() * width + group * GROUP + column] = multiply(value, gain)

    return decode_rows
