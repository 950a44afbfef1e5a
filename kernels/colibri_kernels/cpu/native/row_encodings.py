"""The integer encodings of colibri's containers. A nibble stands for its value less 8."""

from colibri_kernels.cpu.native.bits import Field, nibbles, unpacker
from colibri_kernels.cpu.native.language import Bytes, helper
from colibri_kernels.cpu.native.row_major import STEP, Packing, define
from colibri_kernels.cpu.native.simd import read_bytes
from colibri_kernels.quant.encodings import ENCODINGS

_EVEN_THEN_ODD = [*range(0, STEP, 2), *range(1, STEP, 2)]
_BY_FOURS = sorted(range(STEP), key=lambda column: column % 8 >= 4)


@helper
def _read_int4(address: int, half: int) -> Bytes:
    return nibbles(read_bytes(address), half)


_read_int8 = unpacker(128, _BY_FOURS, [Field(lambda column: 8 * column, 8)], bias=0)
_read_int2 = unpacker(32, _BY_FOURS, [Field(lambda column: 2 * column, 2)], bias=8 - 2)
# A group of 64 is 16 bytes of its codes' low two bits, and then 8 bytes of their top bits.
_INT3_FIELDS = [
    Field(lambda column: column // 64 * 192 + column % 64 * 2, 2),
    Field(lambda column: column // 64 * 192 + 128 + column % 64, 1, shift=2),
]
_read_int3 = unpacker(48, _BY_FOURS, _INT3_FIELDS, bias=8 - 4)

define(Packing(ENCODINGS["int8-row-v1"], "byte", _BY_FOURS, _read_int8, subgroup=STEP))
# Every int4 encoding shares the kernels of one of these two, by whether its group is a multiple of 64.
define(Packing(ENCODINGS["int4-g64-v1"], "unsigned", _EVEN_THEN_ODD, _read_int4))
define(Packing(ENCODINGS["int4-g16-v1"], "unsigned", _EVEN_THEN_ODD, _read_int4, subgroup=16))
define(Packing(ENCODINGS["int3-g64-v1"], "unsigned", _BY_FOURS, _read_int3))
define(Packing(ENCODINGS["int2-row-v1"], "unsigned", _BY_FOURS, _read_int2, subgroup=STEP))
