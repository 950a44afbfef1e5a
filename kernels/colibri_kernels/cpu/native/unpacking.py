"""From an encoding's `QuantFormat` to the code that unpacks one block of 16 rows, with a row in each lane.

That is how tiles lie, so a product needs no sum across lanes, and the scales of 16 rows are taken apart at once. The
rows are transposed 16 bytes at a time, within 128-bit lanes, which every instruction set does cheaply.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from colibri_kernels.common.layout import GROUP, LANES, PANEL
from colibri_kernels.cpu.native.language import I32, I64, Bytes, Floats, Ints, primitive
from colibri_kernels.cpu.native.simd import HALVES, Builder, call, pick_lanes, pointer
from colibri_kernels.quant.blocks import PackedInt, QuantFormat, Scale

# An unpacked group of a panel: its codes as in an int8 tile, then float32 scales and minimums for up to two sub-blocks.
STEP_BYTES = 4 * PANEL
SCALES_AT = GROUP * PANEL
MINIMUMS_AT = SCALES_AT + 2 * STEP_BYTES
UNPACKED_BYTES = SCALES_AT + 4 * STEP_BYTES

_WINDOW, _EACH_BYTE = 16, 0x01010101


def code_bias(code: PackedInt) -> int | None:
    """What an unpacked code is too large by, which the activations' offset takes back in eights. None if signed."""
    return None if code.table or code.flip else -(-code.bias // 8) * 8


def _ints(value: int) -> Any:
    return Ints.llvm(value - (value >> 31 << 32))


class _Rows:
    def __init__(self, builder: Builder, block: QuantFormat, address: int, offsets: int) -> None:
        self._builder = builder
        self._block = block
        places = (pointer(builder, builder.add(offsets, I64(8 * row)), I64) for row in range(LANES))
        self._starts = [builder.add(address, builder.load(place)) for place in places]
        self._windows: dict[int, list[Any]] = {}

    def _joined(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [pick_lanes(self._builder, parts[x], parts[x + 1], both) for x in range(0, len(parts), 2)]
        return parts[0]

    def _zipped(self, first: Any, second: Any, order: tuple[int, ...]) -> Any:
        return pick_lanes(self._builder, first, second, [lane + each for lane in range(0, LANES, 4) for each in order])

    def _transposed(self, start: int) -> list[Any]:
        builder = self._builder
        quad = ir.VectorType(I32, 4)
        rows = [builder.load(pointer(builder, builder.add(each, I64(start)), quad), align=1) for each in self._starts]
        a, b, c, d = (self._joined(rows[first::4]) for first in range(4))
        return [
            self._zipped(self._zipped(a, b, words), self._zipped(c, d, words), pairs)
            for words in ((0, 16, 1, 17), (2, 18, 3, 19))
            for pairs in ((0, 1, 16, 17), (2, 3, 18, 19))
        ]

    def bits(self, byte: int, lowest: int, nbytes: int, mask: int, shift: int = 0) -> Any:
        """From `nbytes` bytes that lie in one word, of a window that is already loaded if there is one."""
        fitting = (x for x in self._windows if 0 <= byte - x < _WINDOW and (byte - x) % 4 + nbytes <= 4)
        start = next(fitting, min(byte, self._block.nbytes - _WINDOW))
        if start not in self._windows:
            self._windows[start] = self._transposed(start)
        index, within = divmod(byte - start, 4)
        assert within + nbytes <= 4
        builder = self._builder
        word = self._windows[start][index]
        down = 8 * within + lowest - shift
        moved = builder.lshr(word, _ints(down)) if down >= 0 else builder.shl(word, _ints(-down))
        return builder.and_(moved, _ints(mask << shift))

    def codes(self, column: int) -> Any:
        """Return four codes of each row, from `column` on."""
        builder = self._builder
        code = self._block.code
        codes = _ints(0)
        shift = 0
        for (byte, lowest, width), following in zip(code.parts(column), code.parts(column + 1), strict=True):
            if following.byte == byte:  # four single bits: a product moves each to its own byte
                spread = builder.mul(self.bits(byte, lowest, 1, 15), _ints(0x00204081 << shift))
                part = builder.and_(spread, _ints(_EACH_BYTE << shift))
            else:
                part = self.bits(byte, lowest, 4, (2**width - 1) * _EACH_BYTE, shift)
            codes = builder.or_(codes, part)
            shift = shift + width
        if code.table:
            table = Bytes.llvm([*code.table] * 4)
            return call(builder, "simd.look_up", Bytes.llvm, table, builder.bitcast(codes, Bytes.llvm))
        return codes if code.flip else builder.add(codes, _ints(-code.bias % 8 * _EACH_BYTE))

    def _factor(self, scale: Scale) -> Any:
        builder = self._builder
        if not scale.is_exponent:
            halves = builder.trunc(self.bits(scale.factor_at, 0, 2, 0xFFFF), HALVES)
            return call(builder, "simd.from_halves", Floats.llvm, halves)
        exponent = self.bits(scale.factor_at, 0, 1, 0xFF)
        normal = builder.shl(builder.sub(exponent, _ints(1)), _ints(23))
        subnormal = builder.shl(builder.add(exponent, _ints(1)), _ints(21))
        return builder.bitcast(
            builder.select(builder.icmp_signed("<", exponent, _ints(2)), subnormal, normal), Floats.llvm
        )

    def scales(self, scale: Scale, gain: float) -> Callable[[int], Any]:
        """Return a function that gives each sub-block's scales, times `gain`."""
        builder, packed_int = self._builder, scale.packed_int
        factor = builder.fmul(self._factor(scale), Floats.llvm(gain * scale.sign))

        def of_sub_block(sub_block: int) -> Any:
            if packed_int is None:
                return factor
            value = _ints(0)
            shift = 0
            for byte, lowest, width in packed_int.parts(sub_block):
                value = builder.or_(value, self.bits(byte, lowest, 1, 2**width - 1, shift))
                shift = shift + width
            value = builder.sub(builder.xor(value, _ints(packed_int.flip)), _ints(packed_int.bias))
            return builder.fmul(factor, builder.sitofp(value, Floats.llvm))

        return of_sub_block


def _store(builder: Builder, target: int, offset: int, value: Any) -> None:
    builder.store(value, pointer(builder, builder.add(target, I64(offset)), value.type), align=64)


def unpacker(block: QuantFormat) -> Callable[[int, int, int], None]:
    @primitive
    def unpack(builder: Builder, address: int, offsets: int, target: int) -> None:
        """`offsets` lists where each row's block lies from `address`. Minimums are divided by 8, to meet offsets."""
        rows = _Rows(builder, block, address, offsets)
        store = functools.partial(_store, builder, target)
        kinds = [(SCALES_AT, block.scale, 1.0), (MINIMUMS_AT, block.minimum, 0.125)]
        for place, of_sub_block in [(place, rows.scales(scale, gain)) for place, scale, gain in kinds if scale]:
            for sub_block in range(block.columns // block.sub_block):
                group, column = divmod(sub_block * block.sub_block, GROUP)
                store(group * UNPACKED_BYTES + place + column // block.sub_block * STEP_BYTES, of_sub_block(sub_block))
        # In the order that they are stored in, so that each window is used up while it is in registers.
        for column in sorted(range(0, block.columns, 4), key=lambda column: block.code.parts(column)[0]):
            store(column // GROUP * UNPACKED_BYTES + column % GROUP // 4 * STEP_BYTES, rows.codes(column))

    return unpack
