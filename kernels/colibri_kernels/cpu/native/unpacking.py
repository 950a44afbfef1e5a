"""From a description in `blocks.py` to the code that unpacks one block of 16 rows, with a row in each lane.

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
from colibri_kernels.quant.blocks import Block, Number, Scale

# An unpacked group of a panel: its codes as in an int8 tile, then float32 scales and minimums for up to two runs.
STEP_BYTES = 4 * PANEL
SCALES_AT = GROUP * PANEL
MINIMUMS_AT, UNPACKED_BYTES = SCALES_AT + 2 * STEP_BYTES, SCALES_AT + 4 * STEP_BYTES

_WINDOW, _EACH_BYTE = 16, 0x01010101


def code_bias(code: Number) -> int | None:
    """What an unpacked code is too large by, which the activations' offset takes back in eights. None if signed."""
    return None if code.table or code.flip else -(-code.bias // 8) * 8


def _ints(value: int) -> Any:
    return Ints.llvm(value - (value >> 31 << 32))


class _Rows:
    def __init__(self, builder: Builder, block: Block, address: int, offsets: int) -> None:
        self._builder, self._block = builder, block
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
        builder, quad = self._builder, ir.VectorType(I32, 4)
        rows = [builder.load(pointer(builder, builder.add(each, I64(start)), quad), align=1) for each in self._starts]
        a, b, c, d = (self._joined(rows[first::4]) for first in range(4))
        return [
            self._zipped(self._zipped(a, b, words), self._zipped(c, d, words), pairs)
            for words in ((0, 16, 1, 17), (2, 18, 3, 19))
            for pairs in ((0, 1, 16, 17), (2, 3, 18, 19))
        ]

    def bits(self, byte: int, lowest: int, span: int, mask: int, shift: int = 0) -> Any:
        """From `span` bytes that lie in one word, of a window that is already loaded if there is one."""
        fitting = (x for x in self._windows if 0 <= byte - x < _WINDOW and (byte - x) % 4 + span <= 4)
        start = next(fitting, min(byte, self._block.nbytes - _WINDOW))
        if start not in self._windows:
            self._windows[start] = self._transposed(start)
        index, within = divmod(byte - start, 4)
        assert within + span <= 4
        builder, word, down = self._builder, self._windows[start][index], 8 * within + lowest - shift
        moved = builder.lshr(word, _ints(down)) if down >= 0 else builder.shl(word, _ints(-down))
        return builder.and_(moved, _ints(mask << shift))

    def codes(self, column: int) -> Any:
        """Four of each row."""
        builder, code, codes, shift = self._builder, self._block.code, _ints(0), 0
        for (byte, lowest, width), following in zip(code.parts(column), code.parts(column + 1), strict=True):
            if following.byte == byte:  # four single bits: a product moves each to its own byte
                spread = builder.mul(self.bits(byte, lowest, 1, 15), _ints(0x00204081 << shift))
                part = builder.and_(spread, _ints(_EACH_BYTE << shift))
            else:
                part = self.bits(byte, lowest, 4, (2**width - 1) * _EACH_BYTE, shift)
            codes, shift = builder.or_(codes, part), shift + width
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
        """For each run."""
        builder, number = self._builder, scale.number
        factor = builder.fmul(self._factor(scale), Floats.llvm(gain))

        def of_run(run: int) -> Any:
            if number is None:
                return factor
            value, shift = _ints(0), 0
            for byte, lowest, width in number.parts(run):
                value, shift = builder.or_(value, self.bits(byte, lowest, 1, 2**width - 1, shift)), shift + width
            value = builder.sub(builder.xor(value, _ints(number.flip)), _ints(number.bias))
            return builder.fmul(factor, builder.sitofp(value, Floats.llvm))

        return of_run


def _store(builder: Builder, target: int, offset: int, value: Any) -> None:
    builder.store(value, pointer(builder, builder.add(target, I64(offset)), value.type), align=64)


def unpacker(block: Block) -> Callable[[int, int, int], None]:
    @primitive
    def unpack(builder: Builder, address: int, offsets: int, target: int) -> None:
        """`offsets` lists where each row's block lies from `address`. Minimums are divided by 8, to meet offsets."""
        rows, store = _Rows(builder, block, address, offsets), functools.partial(_store, builder, target)
        kinds = [(SCALES_AT, block.scale, 1.0), (MINIMUMS_AT, block.minimum, 0.125)]
        for place, of_run in [(place, rows.scales(scale, gain)) for place, scale, gain in kinds if scale]:
            for run in range(block.columns // block.run):
                group, column = divmod(run * block.run, GROUP)
                store(group * UNPACKED_BYTES + place + column // block.run * STEP_BYTES, of_run(run))
        # In the order that they are stored in, so that each window is used up while it is in registers.
        for column in sorted(range(0, block.columns, 4), key=lambda column: block.code.parts(column)[0]):
            store(column // GROUP * UNPACKED_BYTES + column % GROUP // 4 * STEP_BYTES, rows.codes(column))

    return unpack
