"""int3 tiles: a weight is one of eight levels times its group's scale."""

from itertools import pairwise

from colibri_kernels.common.layout import LANES, PANEL
from colibri_kernels.cpu.native.language import Bytes, Floats, Ints, helper, primitive
from colibri_kernels.cpu.native.memory import address_of, i8s_at, int_scratch, u8s_at
from colibri_kernels.cpu.native.simd import Builder, read_i8, read_i32, repeat_int, splat, where_less
from colibri_kernels.cpu.native.strips import EACH_BYTE, as_bytes, ints, look_up
from colibri_kernels.cpu.native.tile_codes import define_conversions, scale_search
from colibri_kernels.cpu.native.tiles import Tiling, define_product
from colibri_kernels.quant.encodings import INT3_LEVELS, INT3_TILE_BYTES

_STEP_BYTES = 4 * PANEL
_HIGH_BITS_AT = 2 * _STEP_BYTES
_BOUNDS = tuple((low + high) / 2 for low, high in pairwise(INT3_LEVELS))


@primitive
def _levels(builder: Builder, low_bits: Ints, low_shift: Ints, high_bits: Ints, high_shift: Ints) -> Bytes:
    low = builder.and_(builder.lshr(low_bits, low_shift), ints(3 * EACH_BYTE))
    high = builder.and_(builder.lshr(high_bits, high_shift), ints(EACH_BYTE))
    return as_bytes(builder, look_up(builder, INT3_LEVELS * 2, builder.or_(low, builder.shl(high, ints(2)))))


@helper
def _read_step(tile: int, step: int, strip: int) -> Bytes:
    low_bits = read_i32(tile + step // 4 * _STEP_BYTES + strip * 4 * LANES)
    high_bits = read_i32(tile + _HIGH_BITS_AT + strip * 4 * LANES)
    return _levels(low_bits, repeat_int(step % 4 * 2), high_bits, repeat_int(step))


@helper
def _bytes_of(tile: int, row: int, column: int) -> tuple[int, int]:
    """The addresses of a code's low two bits and of its high bit."""
    first = tile + row * 4 + column % 4
    return first + column // 16 * _STEP_BYTES, first + _HIGH_BITS_AT


@helper
def _read_codes(tile: int, row: int, first: int) -> Ints:
    levels = address_of(int_scratch(2), 0)
    for column in range(first, first + LANES):
        low_at, high_at = _bytes_of(tile, row, column)
        step = column // 4
        code = u8s_at(low_at, 1)[0] >> step % 4 * 2 & 3 | (u8s_at(high_at, 1)[0] >> step & 1) << 2
        i8s_at(levels, LANES)[column - first] = INT3_LEVELS[code]
    return read_i8(levels)


@helper
def _write_code(tile: int, row: int, column: int, level: int) -> None:
    code = 0
    for bound in _BOUNDS:
        code += level > bound
    low_at, high_at = _bytes_of(tile, row, column)
    low, high = u8s_at(low_at, 1), u8s_at(high_at, 1)
    step = column // 4
    low[0] = (low[0] if step % 4 else 0) | (code & 3) << step % 4 * 2
    high[0] = (high[0] if step else 0) | code >> 2 << step


@helper
def _nearest(ratio: Floats) -> Floats:
    level = splat(INT3_LEVELS[0])
    for index in range(len(_BOUNDS)):
        level = where_less(ratio, splat(_BOUNDS[index]), level, splat(INT3_LEVELS[index + 1]))
    return level


_choose_scale = scale_search(_nearest, INT3_LEVELS[0], INT3_LEVELS[-1])
_TILING = Tiling("int3", INT3_TILE_BYTES, "byte", _read_step, _read_codes, _write_code, _nearest, _choose_scale)
define_product(_TILING)
define_conversions(_TILING)
