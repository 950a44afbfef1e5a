"""Dot products of two tokens at once, for Arm's i8mm. The sums are exact, so they equal those of `integer_dot`.

Its instruction makes a 2 by 2 matrix of sums in each 128 bits: two tokens by two rows. So while a group is summed, two
tokens' vectors are *paired*: of every four rows, one vector has the first two for both tokens, and the other the rest.
Unpacked codes are paired to match, two steps at a time.
"""

from collections.abc import Callable

from llvmlite import ir

from colibri_kernels.common.layout import GROUP, LANES, PANEL, Ints1D
from colibri_kernels.cpu.native.language import BACKEND, I64, Bytes, Ints, helper, primitive
from colibri_kernels.cpu.native.simd import Builder, call, pick_lanes, pointer, read_i32, write_i32

MULTIPLIES_PAIRS = BACKEND.multiplies_pairs  # Its blocks have one strip, and an even number of tokens.
_STEP_BYTES = 4 * PANEL


def _shuffler(*order: int) -> Callable[[Ints, Ints], Ints]:
    """The same shuffle in each 128 bits. Lanes 4 to 7 are the second vector's."""
    lanes = [first + each % 4 + each // 4 * LANES for first in range(0, LANES, 4) for each in order]

    @primitive
    def shuffle(builder: Builder, first: Ints, second: Ints) -> Ints:
        return pick_lanes(builder, first, second, lanes)

    return shuffle


_first_halves, _second_halves = _shuffler(0, 1, 4, 5), _shuffler(2, 3, 6, 7)
_first_rows, _last_rows = _shuffler(0, 4, 1, 5), _shuffler(2, 6, 3, 7)


@primitive
def _add(builder: Builder, sums: Ints, codes: Ints, first: int, second: int) -> Ints:
    both = ir.VectorType(I64, 2)(ir.Undefined)
    for token, address in enumerate((first, second)):
        both = builder.insert_element(both, builder.load(pointer(builder, address, I64), align=1), I64(token))
    activations = pick_lanes(builder, both, both, [0, 1] * (LANES // 4))
    factors = (builder.bitcast(each, Bytes.llvm) for each in (activations, codes))
    return call(builder, "simd.matrix_add", Ints.llvm, sums, *factors)


@helper
def pair_codes(group: int) -> None:
    """Rearrange, in place, a group of a panel that lies as in an int8 tile."""
    for steps in range(group, group + GROUP * PANEL, 2 * _STEP_BYTES):
        for place in range(steps, steps + _STEP_BYTES, 4 * LANES):
            step, next_step = read_i32(place), read_i32(place + _STEP_BYTES)
            write_i32(place, _first_rows(step, next_step))
            write_i32(place + _STEP_BYTES, _last_rows(step, next_step))


@helper
def _swap_pairs(sums: list[Ints], tokens: int) -> None:
    """Pair the vectors of neighbouring tokens, or part them again."""
    for token in range(0, tokens, 2):
        first, second = sums[token], sums[token + 1]
        sums[token], sums[token + 1] = _first_halves(first, second), _second_halves(first, second)


@helper
def add_pairs(sums: list[Ints], codes: int, columns: int, inputs: Ints1D, tokens: int, start: int) -> None:
    """Add so many columns of a strip's paired codes. Each token's activations lie `start` bytes past its input."""
    _swap_pairs(sums, tokens)
    for column in range(0, columns, 8):
        for index in range(tokens):
            rows = read_i32(codes + (column // 4 + index % 2) * _STEP_BYTES)
            token = index - index % 2
            sums[index] = _add(sums[index], rows, inputs[token] + start + column, inputs[token + 1] + start + column)
    _swap_pairs(sums, tokens)
