"""The intrinsics that take packed codes apart. Most are made from a table, and LLVM picks the instructions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from colibri_kernels.common.layout import LANES
from colibri_kernels.cpu.native.language import I8, I32, I64, Bytes, Ints, primitive
from colibri_kernels.cpu.native.simd import Builder, pick_lanes, pointer

WIDTH = 4 * LANES  # bytes in a vector


class Field(NamedTuple):
    """Some of the bits of each code."""

    position: Callable[[int], int]  # from a column to the bit where its field starts
    bits: int
    shift: int = 0  # to its place in the code


def _load(builder: Builder, address: Any, element: ir.Type, count: int) -> Any:
    return builder.load(pointer(builder, address, ir.VectorType(element, count)), align=1)


def _either(builder: Builder, is_second: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.trunc(is_second, ir.IntType(1)), second, first)


@primitive
def nibbles(builder: Builder, packed: Bytes, high: int) -> Bytes:
    return builder.and_(_either(builder, high, packed, builder.lshr(packed, Bytes.llvm(4))), Bytes.llvm(15))


@primitive
def repeat_byte(builder: Builder, x: int) -> Bytes:
    one = builder.insert_element(Bytes.llvm(None), builder.trunc(x, I8), I32(0))
    return pick_lanes(builder, one, one, [0] * WIDTH)


@primitive
def read_halves(builder: Builder, first: int, second: int) -> Bytes:
    low, high = (_load(builder, half, I8, WIDTH // 2) for half in (first, second))
    return pick_lanes(builder, low, high, range(WIDTH))


def shuffler(order: Sequence[int]) -> Callable[[Bytes, Bytes, int], Ints]:
    """Lay two vectors of bytes out in this order, and return the first or the second half."""

    @primitive
    def shuffle(builder: Builder, first: Bytes, second: Bytes, half: int) -> Ints:
        halves = (pick_lanes(builder, first, second, order[start : start + WIDTH]) for start in (0, WIDTH))
        return builder.bitcast(_either(builder, half, *halves), Ints.llvm)

    return shuffle


def unpacker(nbytes: int, order: Sequence[int], fields: Sequence[Field], bias: int) -> Callable[[int, int], Bytes]:
    """Read `nbytes`, and return the codes of the first or the second half of these columns, each plus `bias`."""

    def codes_of(builder: Builder, packed: Any, columns: Sequence[int]) -> Any:
        codes = Bytes.llvm(bias)
        for position, bits, shift in fields:
            holders = pick_lanes(builder, packed, packed, [position(column) // 8 for column in columns])
            lowered = builder.lshr(holders, Bytes.llvm([position(column) % 8 for column in columns]))
            codes = builder.add(codes, builder.shl(builder.and_(lowered, Bytes.llvm(2**bits - 1)), Bytes.llvm(shift)))
        return codes

    @primitive
    def unpack(builder: Builder, address: int, half: int) -> Bytes:
        packed = _load(builder, address, I8, nbytes)
        return _either(
            builder, half, codes_of(builder, packed, order[:WIDTH]), codes_of(builder, packed, order[WIDTH:])
        )

    return unpack


def widener(stride: int, positions: Sequence[int], bits: int, flip: int) -> Callable[[int], Ints]:
    """One signed code a lane, from 32-bit words `stride` bytes apart that each hold a code at all these positions.

    A word is first XORed with `flip`.
    """
    each = len(positions)

    @primitive
    def widen(builder: Builder, address: int) -> Ints:
        lanes = Ints.llvm(None)
        for word in range(LANES // each):
            one = _load(builder, builder.add(address, I64(word * stride)), I32, 1)
            order = [LANES + lane if lane // each == word else lane for lane in range(LANES)]
            lanes = pick_lanes(builder, lanes, pick_lanes(builder, one, one, [0] * LANES), order)
        raised = Ints.llvm([32 - bits - positions[lane % each] for lane in range(LANES)])
        return builder.ashr(builder.shl(builder.xor(lanes, Ints.llvm(flip)), raised), Ints.llvm(32 - bits))

    return widen
