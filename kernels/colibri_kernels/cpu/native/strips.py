"""Reading bit fields from one block of each of 16 rows, with a row in each lane.

That is how tiles lie, so a product needs no sum across lanes, and the scales of 16 rows are taken apart at once. The
rows are transposed in windows of 16 bytes, within 128-bit lanes, which every instruction set does cheaply.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from colibri_kernels.common.layout import LANES
from colibri_kernels.cpu.native.language import BACKEND, I32, I64, Bytes, Ints
from colibri_kernels.cpu.native.simd import Builder, call, pick_lanes, pointer
from colibri_kernels.quant.blocks import Bits, PackedInt

WINDOW_BYTES = 16
EACH_BYTE = 0x01010101


def ints(value: int) -> Any:
    """A constant vector, from 32 unsigned bits."""
    return Ints.llvm(value - (value >> 31 << 32))


def as_bytes(builder: Builder, x: Any) -> Any:
    return builder.bitcast(x, Bytes.llvm)


def shift_down(builder: Builder, word: Any, bits: int) -> Any:
    return builder.lshr(word, ints(bits)) if bits >= 0 else builder.shl(word, ints(-bits))


def merge(builder: Builder, mask: int, chosen: Any, others: Any) -> Any:
    """The bits of `chosen` that `mask` has, and the rest of `others`."""
    return builder.or_(builder.and_(chosen, ints(mask)), builder.and_(others, ints(mask ^ 0xFFFFFFFF)))


def look_up(builder: Builder, table: Sequence[int], indices: Any) -> Any:
    """Replace each byte, which is below 16, by its entry."""
    found = call(builder, "simd.look_up", Bytes.llvm, Bytes.llvm([*table] * 4), as_bytes(builder, indices))
    return builder.bitcast(found, Ints.llvm)


def multishift(builder: Builder, word: Any, positions: Sequence[int]) -> Any:
    """Byte k of each lane gets the eight bits from `positions[k]` on. Bits from outside the lane are junk."""
    starts = Bytes.llvm([(32 * (lane % 2) + position) % 64 for lane in range(LANES) for position in positions])
    return builder.bitcast(call(builder, "simd.multishift", Bytes.llvm, starts, as_bytes(builder, word)), Ints.llvm)


def spread(
    builder: Builder,
    word: Any,
    positions: Sequence[int],
    width: int,
    shift: int = 0,
    mask_of: Callable[[int], Any] = ints,
) -> Any:
    """Give a byte to each of a word's four fields at these bit positions, `shift` bits up in that byte."""
    field = 2**width - 1
    mask = ints(field * EACH_BYTE << shift)
    distances = [position - positions[0] for position in positions]
    if distances == [0, 8, 16, 24]:
        return builder.and_(shift_down(builder, word, positions[0] - shift), mask_of(field * EACH_BYTE << shift))
    if BACKEND.has_byte_permutes:
        return builder.and_(multishift(builder, word, [position - shift for position in positions]), mask)
    if width <= 4 and distances == [0, width, 2 * width, 3 * width]:
        x = builder.and_(shift_down(builder, word, positions[0]), ints(2 ** (4 * width) - 1))
        if width == 1:  # a product moves each bit to its own byte
            return builder.and_(builder.mul(x, ints(0x00204081 << shift)), mask)
        pairs = builder.or_(x, builder.shl(x, ints(16 - 2 * width)))
        pairs = builder.and_(pairs, ints((2 ** (2 * width) - 1) * 0x00010001))
        x = builder.or_(pairs, builder.shl(pairs, ints(8 - width)))
        return builder.and_(builder.shl(x, ints(shift)), mask)
    found = ints(0)
    for byte, position in enumerate(positions):
        place = 8 * byte + shift
        found = builder.or_(found, builder.and_(shift_down(builder, word, position - place), ints(field << place)))
    return found


class Strip:
    def __init__(self, builder: Builder, nbytes: int, address: int, offsets: int, starts: Sequence[int] = ()) -> None:
        """`offsets` lists where each row's block of `nbytes` lies from `address`.

        Windows begin at `starts`. For a field that is in none of those, one begins at that field.
        """
        self.builder = builder
        self.mask_of: Callable[[int], Any] = ints  # makes the masks that most codes need
        self._last_start = nbytes - WINDOW_BYTES
        places = (pointer(builder, builder.add(offsets, I64(8 * row)), I64) for row in range(LANES))
        self._rows = [builder.add(address, builder.load(place)) for place in places]
        self._windows: dict[int, list[Any]] = {min(start, self._last_start): [] for start in starts}

    def _joined(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [pick_lanes(self.builder, parts[x], parts[x + 1], both) for x in range(0, len(parts), 2)]
        return parts[0]

    def _zipped(self, first: Any, second: Any, order: tuple[int, ...]) -> Any:
        return pick_lanes(self.builder, first, second, [lane + each for lane in range(0, LANES, 4) for each in order])

    def _transposed(self, start: int) -> list[Any]:
        builder = self.builder
        quad = ir.VectorType(I32, 4)
        rows = [builder.load(pointer(builder, builder.add(each, I64(start)), quad), align=1) for each in self._rows]
        a, b, c, d = (self._joined(rows[first::4]) for first in range(4))
        return [
            self._zipped(self._zipped(a, b, words), self._zipped(c, d, words), pairs)
            for words in ((0, 16, 1, 17), (2, 18, 3, 19))
            for pairs in ((0, 1, 16, 17), (2, 3, 18, 19))
        ]

    def _word(self, byte: int, nbits: int) -> tuple[Any, int]:
        """A word that holds `nbits` from the start of `byte`, and where that byte begins in it."""
        fitting = (x for x in self._windows if 0 <= byte - x < WINDOW_BYTES and (byte - x) % 4 * 8 + nbits <= 32)
        start = next(fitting, min(byte, self._last_start))
        if not self._windows.get(start):
            self._windows[start] = self._transposed(start)
        index, within = divmod(byte - start, 4)
        assert 8 * within + nbits <= 32
        return self._windows[start][index], 8 * within

    def bits(self, packed_int: PackedInt, index: int) -> Any:
        """The bits of one value of each row."""
        builder = self.builder
        value = ints(0)
        shift = 0
        for byte, lowest, width in packed_int.parts(index):
            word, first = self._word(byte, lowest + width)
            moved = shift_down(builder, word, first + lowest - shift)
            value = builder.or_(value, builder.and_(moved, ints(2**width - 1 << shift)))
            shift += width
        return value

    def four(self, fields: Sequence[Bits], shift: int = 0) -> Any:
        """Four fields of each row, one in each byte of its lane, `shift` bits up."""
        byte, _, width = fields[0]
        positions = [8 * (field.byte - byte) + field.lowest for field in fields]
        if positions[-1] + width <= 32:
            word, first = self._word(byte, positions[-1] + width)
            within = [first + position for position in positions]
            return spread(self.builder, word, within, width, shift, self.mask_of)
        first_two, last_two = (self.four([*two, *two], shift) for two in (fields[:2], fields[2:]))
        low, high = self.builder.and_(first_two, ints(0xFFFF)), self.builder.and_(last_two, ints(0xFFFF0000))
        return self.builder.or_(low, high)
