"""Primitives that unpack quantised weights, generated from each encoding's row in `quant/encodings.py`.

Codes come out as signed bytes, four to a word, which is what `dp4a` and the tensor cores take. A thread unpacks one
chunk of a block, and learns which only as it runs. So what differs between chunks is looked up in a constant.

Loads are whole aligned words, and may reach up to 15 bytes past a matrix. No address depends on a weight's bytes, so
an expert that is overwritten meanwhile gives wrong scratch and nothing worse.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from colibri_kernels import KernelError
from colibri_kernels.common.layout import GROUP, PANEL
from colibri_kernels.cuda.native.instructions import div_mod, emit_divide, emit_from_half, emit_multiply, emit_widen
from colibri_kernels.cuda.native.language import F32, I32, I64, Builder, Floats, IntPair, Words, device, primitive, ptx
from colibri_kernels.cuda.native.maths import ceil_div
from colibri_kernels.cuda.native.products import Matrix
from colibri_kernels.quant.blocks import Bits, Grid, PackedInt, QuantFormat, Scale
from colibri_kernels.quant.codebooks import SIGN_BIT, load_codebook
from colibri_kernels.quant.kinds import SCALE_BYTES, Encoding

_GLOBAL_MEMORY = 1  # NVVM's number for that address space

# (matrix, row, group, codes, scales). It writes 8 words of codes, and 4 floats: the scales of two sub-blocks, and then
# their minimums divided by 8. Both targets must lie on multiples of 16 bytes.
UnpackGroup = Callable[[Matrix, int, int, Words, Floats], None]
# (matrix, columns, row, column), for the 8 codes from that column on.
UnpackEight = Callable[[int, int, int, int], IntPair]


def _look_up(builder: Builder, values: Sequence[int], index: Any) -> Any:
    """values[index], for at most 8 values of a byte each."""
    if len(set(values)) == 1:
        return I32(values[0])
    table = I64(int.from_bytes(bytes(values).ljust(8, b"\0"), "little", signed=True))
    return builder.and_(builder.trunc(builder.lshr(table, builder.shl(index, I64(3))), I32), I32(255))


def _load(builder: Builder, kind: str, address: Any, offset: Any) -> Any:
    return ptx(builder, f"ld.global.nc.{kind} $0, [$1];", [I32], builder.add(address, builder.zext(offset, I64)))


def _permute(builder: Builder, a: Any, b: Any, picks: Any) -> Any:
    """Each hexadecimal digit of `picks` names one of the eight bytes of a and b."""
    return ptx(builder, "prmt.b32 $0, $1, $2, $3;", [I32], a, b, picks)


def _word_of(values: Sequence[int]) -> Any:
    return I32(int.from_bytes(bytes(value & 255 for value in values), "little", signed=True))


class _Window:
    """Reads at constant offsets from one address, in loads as wide as its alignment allows. LLVM shares equal ones."""

    def __init__(self, builder: Builder, address: Any, alignment: int) -> None:
        self._builder = builder
        self._address = address
        self._alignment = alignment

    def read(self, offset: int) -> Any:
        """The bytes from `offset` to the next multiple of 4."""
        return self._builder.lshr(self._word(offset - offset % 4), I32(offset % 4 * 8))

    def _word(self, offset: int) -> Any:
        builder = self._builder
        if self._alignment % 16 == 0:
            start = builder.add(self._address, I64(offset - offset % 16))
            return ptx(builder, "ld.global.nc.v4.u32 {$0, $1, $2, $3}, [$4];", [I32] * 4, start)[offset % 16 // 4]
        if self._alignment % 4 == 0:
            return _load(builder, "u32", self._address, I32(offset))
        aligned = builder.and_(self._address, I64(-4))
        skipped = builder.and_(builder.trunc(self._address, I32), I32(3))
        low, high = (_load(builder, "u32", aligned, I32(offset + more)) for more in (0, 4))
        return _permute(builder, low, high, builder.add(builder.mul(skipped, I32(0x1111)), I32(0x3210)))


def _spread(builder: Builder, bits: Any, four: Sequence[Bits]) -> Any:
    """Give a byte to each of four fields, the first of which is the lowest of `bits`."""
    width = four[0].width
    mask = 2**width - 1
    distances = [8 * (each.byte - four[0].byte) + each.lowest - four[0].lowest for each in four]
    if distances == [0, 8, 16, 24]:
        return builder.and_(bits, _word_of([mask] * 4))
    if distances != [0, width, 2 * width, 3 * width]:
        raise KernelError(f"the GPU can't unpack four codes that lie at {four}")
    word = I32(0)
    for index in range(4):
        field = builder.and_(bits, I32(mask << index * width))
        word = builder.or_(word, builder.shl(field, I32(index * (8 - width))))
    return word


def _signed(builder: Builder, code: PackedInt, word: Any) -> Any:
    if code.flip:  # they are signed bytes already
        return word
    if code.table:
        return _from_table(builder, code.table, word)
    # No byte borrows from its neighbour.
    return builder.xor(builder.add(word, _word_of([128 - code.bias] * 4)), _word_of([128] * 4))


def _from_table(builder: Builder, table: Sequence[int], word: Any) -> Any:
    """Replace each byte, which is below 16, by its entry."""
    nibbles = _permute(builder, builder.or_(word, builder.lshr(word, I32(4))), I32(0), I32(0x4420))
    within = builder.and_(nibbles, I32(0x7777))
    quarters = [_word_of(table[start : start + 4]) for start in range(0, 16, 4)]
    lower = _permute(builder, quarters[0], quarters[1], within)
    upper = _permute(builder, quarters[2], quarters[3], within)
    is_upper = builder.and_(builder.lshr(nibbles, I32(1)), I32(0x4444))
    return _permute(builder, lower, upper, builder.or_(is_upper, I32(0x3210)))


def _codes(builder: Builder, code: PackedInt, block: Any, alignment: int, chunk: Any, chunks: int, size: int) -> Any:
    """The words of one chunk of `size` columns, in a block that has `chunks` of them."""
    words = [I32(0)] * (size // 4)
    shift = 0
    for part, first in enumerate(code.parts(0)):
        places = [[code.parts(each * size + column)[part] for column in range(size)] for each in range(chunks)]
        starts = [each[0].byte for each in places]
        address = builder.add(block, builder.zext(_look_up(builder, starts, chunk), I64))
        window = _Window(builder, address, math.gcd(alignment, *starts))
        for column in range(0, size, 4):
            [offset] = {each[column].byte - each[0].byte for each in places}
            lowest = _look_up(builder, [each[column].lowest for each in places], chunk)
            fields = _spread(builder, builder.lshr(window.read(offset), lowest), places[0][column : column + 4])
            words[column // 4] = builder.or_(words[column // 4], builder.shl(fields, I32(shift)))
        shift += first.width
    return [_signed(builder, code, word) for word in words]


def _bits(builder: Builder, packed_int: PackedInt, block: Any, chunk: Any, indices: Sequence[int]) -> Any:
    """The bits of the value at `indices[chunk]`. Some values may have fewer parts than others."""
    all_parts = [packed_int.parts(index) for index in indices]
    value = I32(0)
    for part in range(max(map(len, all_parts))):
        places = [parts[part] if part < len(parts) else Bits(0, 0, 0) for parts in all_parts]
        byte = _look_up(builder, [each.byte for each in places], chunk)
        if all(each.width == 16 for each in places):  # a float16, which is always aligned
            return _load(builder, "u16", block, byte)
        field = _load(builder, "u8", block, byte)
        if any(each.lowest + each.width > 8 for each in places):
            field = builder.or_(field, builder.shl(_load(builder, "u8", block, builder.add(byte, I32(1))), I32(8)))
        field = builder.lshr(field, _look_up(builder, [each.lowest for each in places], chunk))
        field = builder.and_(field, _look_up(builder, [2**each.width - 1 for each in places], chunk))
        shifts = [sum(each.width for each in parts[:part]) for parts in all_parts]
        value = builder.or_(value, builder.shl(field, _look_up(builder, shifts, chunk)))
    return value


def _codebook_address(builder: Builder, name: str) -> Any:
    if name not in builder.module.globals:
        words = load_codebook(name).words()
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I32, len(words)), name, _GLOBAL_MEMORY)
        table.initializer = table.value_type(words)
        table.linkage = "internal"
    return builder.ptrtoint(builder.module.globals[name], I64)


def _sign_byte(builder: Builder, signs: PackedInt, block: Any, chunk: Any, indices: Sequence[int]) -> Any:
    """A bit for each of eight columns."""
    bits = _bits(builder, signs, block, chunk, indices)
    if signs.width == 7:
        count = ptx(builder, "popc.b32 $0, $1;", [I32], bits)
        return builder.or_(bits, builder.shl(builder.and_(count, I32(1)), I32(7)))
    return builder.mul(bits, I32(255)) if signs.width == 1 else bits


def _grid_codes(builder: Builder, grid: Grid, block: Any, chunk: Any, columns: int) -> list[Any]:
    """The words of one group, in a block of `columns`."""
    codebook = load_codebook(grid.codebook)
    table = _codebook_address(builder, grid.codebook)
    words = []
    for column in range(0, GROUP, 4):
        same_columns = range(column, columns, GROUP)  # in each of the block's groups
        if column % 8 == 0:
            signs = _sign_byte(builder, grid.signs, block, chunk, [each // 8 for each in same_columns])
        if column % codebook.columns == 0:
            index = _bits(builder, grid.indices, block, chunk, [each // codebook.columns for each in same_columns])
            entry = _load(builder, "u32", table, builder.shl(index, I32(2)))
        levels = builder.and_(builder.lshr(entry, I32(column % codebook.columns)), _word_of([15] * 4))
        four_signs = builder.and_(builder.lshr(signs, I32(column % 8)), I32(15))
        # A product moves each sign to its own byte.
        spread = builder.and_(builder.mul(four_signs, I32(0x00204081 << SIGN_BIT)), _word_of([1 << SIGN_BIT] * 4))
        words.append(_from_table(builder, codebook.table, builder.or_(levels, spread)))
    return words


def _scales(builder: Builder, quant: QuantFormat, scale: Scale, gain: float, block: Any, chunk: Any) -> list[Any]:
    """Those of a group's sub-blocks, times `gain`."""
    halves = GROUP // quant.sub_block
    scales = []
    for half in range(halves):
        indices = range(half, quant.sub_blocks, halves)
        value = emit_widen(builder, scale.float_type, _bits(builder, scale.factor, block, chunk, indices))
        if gain * scale.gain != 1:
            value = emit_multiply(builder, value, F32(gain * scale.gain))
        if small := scale.packed_int:
            bits = builder.xor(_bits(builder, small, block, chunk, indices), I32(small.flip))
            multiple = builder.sitofp(builder.sub(bits, I32(small.bias)), F32)
            if scale.offset:
                multiple = ptx(builder, "add.rn.f32 $0, $1, $2;", [F32], multiple, F32(scale.offset))
            value = emit_multiply(builder, value, multiple)
        scales.append(value)
    return scales


def _store(builder: Builder, target: Any, values: Sequence[Any]) -> None:
    quad = ir.VectorType(values[0].type, 4)
    for first in range(0, len(values), 4):
        vector = quad(ir.Undefined)
        for index in range(4):
            vector = builder.insert_element(vector, values[first + index], I32(index))
        builder.store(vector, builder.bitcast(builder.gep(target, [I64(first)]), quad.as_pointer()), align=16)


def block_unpacker(quant: QuantFormat) -> UnpackGroup:
    chunks = quant.columns // GROUP
    code = quant.code

    @primitive
    def unpack_numbered(
        builder: Builder,
        blocks: int,
        apart: int,
        number: int,
        multiplier: float,
        divisor: float,
        codes: Words,
        out: Floats,
    ) -> None:
        """`number` counts groups from the start of the matrix."""
        block_number = builder.udiv(number, I64(chunks))
        chunk = builder.urem(number, I64(chunks))
        block = builder.add(blocks, builder.mul(block_number, I64(quant.nbytes)))
        if isinstance(code, Grid):
            _store(builder, codes, _grid_codes(builder, code, block, chunk, quant.columns))
        else:
            _store(builder, codes, _codes(builder, code, block, math.gcd(quant.nbytes, 16), chunk, chunks, GROUP))
        if quant.has_scales_apart:
            block = builder.add(apart, builder.mul(block_number, I64(quant.bytes_apart)))
        scales = _scales(builder, quant, quant.scale, 1, block, chunk)
        if quant.has_tensor_scale:
            scales = [emit_divide(builder, emit_multiply(builder, scale, multiplier), divisor) for scale in scales]
        minimums = _scales(builder, quant, quant.minimum, 1 / 8, block, chunk) if quant.minimum else [F32(0)]
        _store(builder, out, [scales[0], scales[-1], minimums[0], minimums[-1]])

    @device
    def unpack(matrix: Matrix, row: int, group: int, codes: Words, scales: Floats) -> None:
        number = row * ceil_div(matrix.columns, GROUP) + group
        unpack_numbered(matrix.codes, matrix.scales, number, matrix.multiplier, matrix.divisor, codes, scales)

    return unpack


def tile_unpacker(code: PackedInt, tile_bytes: int) -> UnpackGroup:
    @primitive
    def unpack_row(builder: Builder, tile: int, row: int, codes: Words, scales: Floats) -> None:
        _store(builder, codes, _codes(builder, code, builder.add(tile, builder.mul(row, I64(4))), 4, None, 1, GROUP))
        scale = _load(builder, "u16", builder.add(tile, builder.mul(row, I64(2))), I32(tile_bytes - SCALE_BYTES))
        _store(builder, scales, [emit_from_half(builder, scale), F32(0), F32(0), F32(0)])

    @device
    def unpack(matrix: Matrix, row: int, group: int, codes: Words, scales: Floats) -> None:
        panel, within = div_mod(row, PANEL)
        unpack_row(matrix.codes + (panel * ceil_div(matrix.columns, GROUP) + group) * tile_bytes, within, codes, scales)

    return unpack


def row_unpacker(code: PackedInt, encoding: Encoding) -> UnpackEight:
    unit_columns, unit_bytes = encoding.unit
    block_columns = math.lcm(unit_columns, 8)
    block_bytes = block_columns // unit_columns * unit_bytes

    @primitive
    def unpack(builder: Builder, matrix: int, columns: int, row: int, column: int) -> IntPair:
        units = builder.udiv(builder.add(columns, I64(unit_columns - 1)), I64(unit_columns))
        start = builder.add(matrix, builder.mul(builder.mul(row, units), I64(unit_bytes)))
        block = builder.add(start, builder.mul(builder.udiv(column, I64(block_columns)), I64(block_bytes)))
        chunk = builder.udiv(builder.urem(column, I64(block_columns)), I64(8))
        low, high = _codes(builder, code, block, math.gcd(unit_bytes, 4), chunk, block_columns // 8, 8)
        return builder.sext(low, I64), builder.sext(high, I64)

    return unpack
