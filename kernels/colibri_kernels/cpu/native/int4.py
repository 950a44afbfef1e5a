"""int4 tiles: a weight is (nibble - 8) times its group's scale."""

from colibri_kernels.cpu.native.bits import nibbles, widener
from colibri_kernels.cpu.native.language import Bytes, Floats, Ints, helper
from colibri_kernels.cpu.native.memory import u8s_at
from colibri_kernels.cpu.native.simd import read_bytes
from colibri_kernels.cpu.native.tile_codes import define_conversions, nearest_integer, scale_search
from colibri_kernels.cpu.native.tiles import Tiling, define_product
from colibri_kernels.quant.encodings import INT4_TILE_BYTES


@helper
def _read_step(tile: int, step: int, strip: int) -> Bytes:
    return nibbles(read_bytes(tile + step // 2 * 128 + strip * 64), step % 2)


@helper
def _byte_at(tile: int, row: int, column: int) -> int:
    return tile + column // 8 * 128 + row * 4 + column % 4


# A nibble less 8 is that nibble with its top bit flipped, read as signed.
_widen = widener(128, [0, 8, 16, 24, 4, 12, 20, 28], bits=4, flip=0x88888888)


@helper
def _read_codes(tile: int, row: int, column: int) -> Ints:
    return _widen(_byte_at(tile, row, column))


@helper
def _write_code(tile: int, row: int, column: int, code: int) -> None:
    byte = u8s_at(_byte_at(tile, row, column), 1)
    byte[0] = byte[0] | (code + 8) << 4 if column & 4 else code + 8


@helper
def _nearest(ratio: Floats) -> Floats:
    return nearest_integer(ratio, -8, 7)


_choose_scale = scale_search(_nearest, -8, 7)
_TILING = Tiling("int4", INT4_TILE_BYTES, "unsigned", _read_step, _read_codes, _write_code, _nearest, _choose_scale)
define_product(_TILING)
define_conversions(_TILING)
