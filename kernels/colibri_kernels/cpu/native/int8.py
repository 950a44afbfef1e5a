"""int8 tiles: a weight is its signed byte times its group's scale."""

from colibri_kernels.cpu.native.bits import widener
from colibri_kernels.cpu.native.language import Floats, Ints, helper
from colibri_kernels.cpu.native.memory import i8s_at
from colibri_kernels.cpu.native.simd import absolute, lane_max, maximum
from colibri_kernels.cpu.native.tile_codes import define_conversions, nearest_integer
from colibri_kernels.cpu.native.tiles import Tiling, define_product, read_byte_step
from colibri_kernels.quant.encodings import INT8_TILE_BYTES


@helper
def _byte_at(tile: int, row: int, column: int) -> int:
    return tile + column // 4 * 128 + row * 4 + column % 4


_widen = widener(128, [0, 8, 16, 24], bits=8, flip=0)


@helper
def _read_codes(tile: int, row: int, column: int) -> Ints:
    return _widen(_byte_at(tile, row, column))


@helper
def _write_code(tile: int, row: int, column: int, code: int) -> None:
    i8s_at(_byte_at(tile, row, column), 1)[0] = code


@helper
def _nearest(ratio: Floats) -> Floats:
    return nearest_integer(ratio, -127, 127)


@helper
def _choose_scale(low: Floats, high: Floats, low_importance: Floats, high_importance: Floats) -> float:
    """At 8 bits, a search gains nothing that shows."""
    return lane_max(maximum(absolute(low), absolute(high))) / 127


_TILING = Tiling("int8", INT8_TILE_BYTES, "byte", read_byte_step, _read_codes, _write_code, _nearest, _choose_scale)
define_product(_TILING)
define_conversions(_TILING)
