"""int3 tiles: a weight is one of eight levels times its group's scale."""

import numpy as np

from colibri_kernels.common.layout import LANES, PANEL
from colibri_kernels.cpu.native.language import BACKEND, I32, I64, Bytes, Floats, Ints, helper, primitive
from colibri_kernels.cpu.native.memory import address_of, i8s_at, int_scratch, u8s_at
from colibri_kernels.cpu.native.simd import Builder, call, read_i8, read_i32, repeated, splat, where_less
from colibri_kernels.cpu.native.strips import EACH_BYTE, as_bytes, ints, look_up, merge
from colibri_kernels.cpu.native.tile_codes import define_conversions, scale_search
from colibri_kernels.cpu.native.tiles import Tiling, define_product
from colibri_kernels.quant.encodings import INT3_LEVELS, INT3_TILE_BYTES

_PLANE_BYTES = 4 * PANEL
_LEVELS = np.array(INT3_LEVELS)
_BOUNDS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_CODES = np.searchsorted(_BOUNDS, np.arange(-128, 128))  # of each signed byte


@primitive
def _joined(builder: Builder, low_bits: Ints, high_bits: Ints, eight: int) -> Ints:
    """The codes of one of a group's four sets of eight columns, as nibbles. The top bit of each is junk."""
    number = repeated(builder, builder.trunc(eight, I32))
    low = builder.lshr(low_bits, builder.shl(builder.and_(number, ints(1)), ints(1)))
    high = call(builder, "llvm.fshr.v16i32", Ints.llvm, high_bits, high_bits, builder.sub(number, ints(2)))  # rotates
    return merge(builder, 0x33333333, low, high)


@primitive
def _levels(builder: Builder, joined: Ints, half: int) -> Bytes:
    codes = builder.lshr(joined, repeated(builder, builder.trunc(builder.shl(half, I64(2)), I32)))
    if not BACKEND.has_byte_permutes:
        codes = builder.and_(codes, ints(15 * EACH_BYTE))
    return as_bytes(builder, look_up(builder, INT3_LEVELS * 2, codes))


@helper
def _read_step(tile: int, step: int, strip: int) -> Bytes:
    low_bits = read_i32(tile + step // 4 * _PLANE_BYTES + strip * 4 * LANES)
    high_bits = read_i32(tile + 2 * _PLANE_BYTES + strip * 4 * LANES)
    return _levels(_joined(low_bits, high_bits, step // 2), step % 2)


@helper
def _places(tile: int, row: int, column: int) -> tuple[int, int, int, int]:
    """The address and the position of a code's low two bits, and then of its high bit."""
    first = tile + row * 4 + column % 4
    nibble = column // 4 % 2 * 4
    eight = column // 8
    return first + eight // 2 * _PLANE_BYTES, nibble + eight % 2 * 2, first + 2 * _PLANE_BYTES, nibble + eight


@helper
def _read_codes(tile: int, row: int, first: int) -> Ints:
    levels = address_of(int_scratch(2), 0)
    for column in range(first, first + LANES):
        low_at, low_bit, high_at, high_bit = _places(tile, row, column)
        code = u8s_at(low_at, 1)[0] >> low_bit & 3 | (u8s_at(high_at, 1)[0] >> high_bit & 1) << 2
        i8s_at(levels, LANES)[column - first] = _LEVELS[code]
    return read_i8(levels)


@helper
def _write_code(tile: int, row: int, column: int, level: int) -> None:
    code = _CODES[level + 128]
    low_at, low_bit, high_at, high_bit = _places(tile, row, column)
    low, high = u8s_at(low_at, 1), u8s_at(high_at, 1)
    low[0] = (low[0] if low_bit else 0) | (code & 3) << low_bit
    high[0] = (high[0] if high_bit else 0) | code >> 2 << high_bit


@helper
def _nearest(ratio: Floats) -> Floats:
    level = splat(_LEVELS[0])
    for index in range(len(_BOUNDS)):
        level = where_less(ratio, splat(_BOUNDS[index]), level, splat(_LEVELS[index + 1]))
    return level


_choose_scale = scale_search(_nearest, INT3_LEVELS[0], INT3_LEVELS[-1])
_TILING = Tiling("int3", INT3_TILE_BYTES, "byte", _read_step, _read_codes, _write_code, _nearest, _choose_scale)
define_product(_TILING)
define_conversions(_TILING)
