"""From an encoding's `QuantFormat` to the code that unpacks one block of 16 rows, into the layout of an int8 tile."""

from collections.abc import Callable, Iterator
from typing import Any

from colibri_kernels.common.layout import GROUP, PANEL
from colibri_kernels.cpu.native.grids import grid_codes
from colibri_kernels.cpu.native.language import I64, Floats, primitive
from colibri_kernels.cpu.native.simd import Builder, pointer, widen
from colibri_kernels.cpu.native.strips import EACH_BYTE, WINDOW_BYTES, Strip, ints, look_up
from colibri_kernels.quant.blocks import Bits, Grid, PackedInt, QuantFormat, Scale, table_of

# An unpacked group of a panel: its codes as in an int8 tile, then float32 scales and minimums for up to two sub-blocks.
STEP_BYTES = 4 * PANEL
SCALES_AT = GROUP * PANEL
MINIMUMS_AT = SCALES_AT + 2 * STEP_BYTES
UNPACKED_BYTES = SCALES_AT + 4 * STEP_BYTES
K_BLOCK = 256  # columns: whole blocks of every encoding, and small enough for the L1 cache

# (address, offsets, target, multiplier, divisor). `offsets` lists where each row's block lies from `address`. The last
# two are the tensor scale, or 1.
Unpack = Callable[[int, int, int, Floats, Floats], None]


def code_range(code: PackedInt | Grid) -> tuple[int, int]:
    if isinstance(code, PackedInt) and not code.table:
        return -code.bias, 2**code.width - 1 - code.bias
    return min(table_of(code)), max(table_of(code))


def code_bias(code: PackedInt | Grid) -> int | None:
    """What an unpacked code is too large by, which the activations' offset takes back in eights. None if signed."""
    lowest, highest = code_range(code)
    bias = -(lowest // 8) * 8
    return bias if highest + bias < 128 else None


def steps_in_16_bits(code: PackedInt | Grid) -> int:
    """How many steps of the unsigned `integer_dot` may follow one another: 1, 2, 4 or 8. It is 0 for signed codes."""
    bias = code_bias(code)
    if bias is None:
        return 0
    largest_step = 2 * 127 * (code_range(code)[1] + bias)
    return max(steps for steps in (1, 2, 4, 8) if steps * largest_step < 1 << 15)


def block_strip(builder: Builder, block: QuantFormat, address: int, offsets: int) -> Strip:
    # A grid's fields lie in whole words, after any float16.
    starts = range(block.nbytes % 4, block.nbytes, WINDOW_BYTES) if isinstance(block.code, Grid) else ()
    return Strip(builder, block.nbytes, address, offsets, starts)


def _packed_codes(strip: Strip, code: PackedInt, column: int) -> Any:
    builder = strip.builder
    codes = ints(0)
    shift = 0
    for fields in zip(*(code.parts(column + each) for each in range(4)), strict=True):
        codes = builder.or_(codes, strip.four(fields, shift))
        shift += fields[0].width
    bias = code_bias(code)
    if code.table:
        return look_up(builder, [value + (bias or 0) for value in code.table], codes)
    return codes if bias is None else builder.add(codes, ints((bias - code.bias) * EACH_BYTE))


def block_codes(strip: Strip, block: QuantFormat) -> Iterator[tuple[int, Any]]:
    """Each fourth column, with the four codes of each row from there on."""
    code = block.code
    columns = range(0, block.columns, 4)
    if isinstance(code, Grid):
        yield from zip(columns, grid_codes(strip, code, block.columns, code_bias(code) or 0), strict=True)
        return
    # In the order that they are stored in, so that each window is used up while it is in registers.
    for column in sorted(columns, key=lambda column: code.parts(column)[0]):
        yield column, _packed_codes(strip, code, column)


def _scales(strip: Strip, scale: Scale, count: int, gain: float = 1) -> Iterator[Any]:
    """The scales of `count` sub-blocks, times `gain`."""
    builder = strip.builder
    factors: dict[tuple[Bits, ...], Any] = {}
    for sub_block in range(count):
        place = tuple(scale.factor.parts(sub_block))
        if place not in factors:
            factor = widen(builder, scale.float_type, strip.bits(scale.factor, sub_block))
            factors[place] = builder.fmul(factor, Floats.llvm(float(gain * scale.gain)))
        if scale.packed_int is None:
            yield factors[place]
            continue
        bits = builder.xor(strip.bits(scale.packed_int, sub_block), ints(scale.packed_int.flip))
        value = builder.sitofp(builder.sub(bits, ints(scale.packed_int.bias)), Floats.llvm)
        if scale.offset:
            value = builder.fadd(value, Floats.llvm(scale.offset))
        yield builder.fmul(factors[place], value)


def block_scales(
    strip: Strip, block: QuantFormat, count: int, multiplier: Any, divisor: Any
) -> Iterator[tuple[Any, Any]]:
    """The scale of each of `count` sub-blocks, and its minimum or None. That is divided by 8, to meet the offsets."""
    builder = strip.builder
    minimums = _scales(strip, block.minimum, count, 1 / 8) if block.minimum else iter(())
    for scale in _scales(strip, block.scale, count):
        in_all = builder.fdiv(builder.fmul(scale, multiplier), divisor) if block.has_tensor_scale else scale
        yield in_all, next(minimums, None)


def _store(builder: Builder, target: int, offset: int, value: Any) -> None:
    builder.store(value, pointer(builder, builder.add(target, I64(offset)), value.type), align=64)


def _store_scales(strip: Strip, block: QuantFormat, count: int, target: int, multiplier: Any, divisor: Any) -> None:
    for sub_block, (scale, minimum) in enumerate(block_scales(strip, block, count, multiplier, divisor)):
        group, column = divmod(sub_block * block.sub_block, GROUP)
        place = group * UNPACKED_BYTES + column // block.sub_block * STEP_BYTES
        _store(strip.builder, target, place + SCALES_AT, scale)
        if minimum is not None:
            _store(strip.builder, target, place + MINIMUMS_AT, minimum)


def unpacker(block: QuantFormat) -> Unpack:
    @primitive
    def unpack(builder: Builder, address: int, offsets: int, target: int, multiplier: Floats, divisor: Floats) -> None:
        strip = block_strip(builder, block, address, offsets)
        if not block.has_scales_apart:
            _store_scales(strip, block, block.sub_blocks, target, multiplier, divisor)
        for column, codes in block_codes(strip, block):
            _store(builder, target, column // GROUP * UNPACKED_BYTES + column % GROUP // 4 * STEP_BYTES, codes)

    return unpack


def scale_unpacker(block: QuantFormat) -> Unpack:
    """For scales that lie apart. It reads one window of each row, and unpacks a K block's."""
    count = K_BLOCK // block.sub_block if block.has_scales_apart else 0

    @primitive
    def unpack(builder: Builder, address: int, offsets: int, target: int, multiplier: Floats, divisor: Floats) -> None:
        _store_scales(Strip(builder, WINDOW_BYTES, address, offsets), block, count, target, multiplier, divisor)

    return unpack
