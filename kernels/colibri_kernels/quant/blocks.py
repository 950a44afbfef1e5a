"""How to describe where the bits of a block of weights lie, and a decoder that follows such a description.

The descriptions themselves are in the table in `encodings.py`. The CPU's and the GPU's kernels are generated from
them too.

A row is whole blocks. A block is cut into sub-blocks of columns that share a scale:

    weight = (factor * the sub-block's scale) * code - (minimum's factor * the sub-block's minimum)
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.quant.codebooks import SIGN_BIT, load_codebook
from colibri_kernels.quant.float_types import ITEM_BYTES, widen


class Bits(NamedTuple):
    """A field, which may reach into the next byte."""

    byte: int
    lowest: int
    width: int


class PackedInt(NamedTuple):
    """Where the bits of a small integer lie, for each column or for each sub-block."""

    parts: Callable[[int], list[Bits]]  # the least significant first
    bias: int = 0  # to be subtracted
    table: Sequence[int] = ()  # or else what each of 16 values stands for
    flip: int = 0  # bits to invert first: with a bias of 128, this makes a signed byte

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts(0))


class Grid(NamedTuple):
    """Codes that are looked up four or eight at a time in a codebook, and then given signs."""

    codebook: str  # see codebooks.py
    indices: PackedInt  # for each lookup: a byte, and maybe higher bits
    # For each eight columns. It has a bit for each; or for seven, and the last makes the parity even; or one for all.
    signs: PackedInt


class Scale(NamedTuple):
    """A sub-block's scale is `(factor * gain) * (packed_int + offset)`, or only the first of these."""

    factor: PackedInt  # the bits of a float, which most formats share among all sub-blocks
    packed_int: PackedInt | None = None
    float_type: str = "f16"  # see float_types.py
    gain: float = 1  # a power of two. It is -1 for a minimum that is added to the weights, and not subtracted
    offset: float = 0


class QuantFormat(NamedTuple):
    """A block holds `columns` weights in `nbytes`, and a sub-block shares a scale."""

    columns: int
    nbytes: int
    sub_block: int
    code: PackedInt | Grid
    scale: Scale
    minimum: Scale | None = None
    has_scales_apart: bool = False  # they are a tensor of their own, with a float for each sub-block
    has_tensor_scale: bool = False  # one float32 for the whole matrix may multiply or divide each scale

    @property
    def sub_blocks(self) -> int:
        return self.columns // self.sub_block

    @property
    def bytes_apart(self) -> int:
        """The size of a block's scales, if they lie apart."""
        return self.sub_blocks * ITEM_BYTES[self.scale.float_type] if self.has_scales_apart else 0


def striped(start: int, stripe: int, width: int) -> Callable[[int], Bits]:
    """`stripe` values lie in the lowest bits of as many bytes, the next in the bits above, and so on to new bytes."""
    each = 8 // width
    return lambda index: Bits(
        start + index // (stripe * each) * stripe + index % stripe, index // stripe % each * width, width
    )


def in_words(start: int, stride: int, positions: Sequence[int], width: int) -> Callable[[int], Bits]:
    """Words lie `stride` bytes apart, and each holds a value at every one of these bit positions."""

    def bits(index: int) -> Bits:
        word, within = divmod(index, len(positions))
        byte, lowest = divmod(positions[within], 8)
        return Bits(start + word * stride + byte, lowest, width)

    return bits


def fixed(byte: int, lowest: int, width: int) -> Callable[[int], Bits]:
    """One value for the whole block."""
    return lambda _: Bits(byte, lowest, width)


def packed(*parts: Callable[[int], Bits], bias: int = 0, table: Sequence[int] = ()) -> PackedInt:
    """An integer whose bits lie in these parts, the least significant first."""
    return PackedInt(lambda index: [part(index) for part in parts], bias, table)


def half(byte: int) -> PackedInt:
    """The bits of a block's float16."""
    return packed(fixed(byte, 0, 16))


def signed_bytes(start: int) -> PackedInt:
    return packed(striped(start, 1, 8), bias=128)._replace(flip=128)


def six_bits(start: int, nibble: int) -> PackedInt:
    """Q4_K's scales and minimums. The last four of each take their top bits from the bytes of the first four."""
    return PackedInt(
        lambda sub_block: (
            [Bits(start + sub_block, 0, 6)]
            if sub_block < 4
            else [Bits(8 + sub_block, nibble, 4), Bits(start + sub_block - 4, 6, 2)]
        )
    )


def table_of(code: PackedInt | Grid) -> Sequence[int]:
    """What each of 16 looked-up values stands for. It is empty if the codes are plain integers."""
    return load_codebook(code.codebook).table if isinstance(code, Grid) else code.table


def _bits_of(packed_int: PackedInt, blocks: NDArray[np.uint8], count: int) -> NDArray[np.int32]:
    values = np.zeros((*blocks.shape[:-1], count), np.int32)
    for index in range(count):
        for byte, lowest, width in reversed(packed_int.parts(index)):
            field = blocks[..., byte].astype(np.int32)
            if lowest + width > 8:
                field |= blocks[..., byte + 1].astype(np.int32) << 8
            values[..., index] = values[..., index] << width | field >> lowest & 2**width - 1
    return values


def values_of(packed_int: PackedInt, blocks: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
    """The first `count` values of each block. A block's bytes lie along the last axis."""
    bits = _bits_of(packed_int, blocks, count)
    values = np.take(packed_int.table, bits) if packed_int.table else (bits ^ packed_int.flip) - packed_int.bias
    return np.asarray(values, np.float32)


def _grid_values(grid: Grid, blocks: NDArray[np.uint8], columns: int) -> NDArray[np.float32]:
    codebook = load_codebook(grid.codebook)
    levels = codebook.entries[_bits_of(grid.indices, blocks, columns // codebook.columns)].reshape(-1, columns)
    signs = _bits_of(grid.signs, blocks, columns // 8).astype(np.uint8)
    if grid.signs.width == 7:
        signs |= np.bitwise_count(signs) << 7
    elif grid.signs.width == 1:
        signs *= 255
    is_negative = np.unpackbits(signs, axis=1, bitorder="little")
    return np.asarray(np.take(codebook.table, levels | is_negative << SIGN_BIT), np.float32)


def scales_of(scale: Scale, blocks: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
    """The scales of each block's `count` sub-blocks."""
    scales = widen(scale.float_type, _bits_of(scale.factor, blocks, count)) * np.float32(scale.gain)
    if scale.packed_int:
        scales *= values_of(scale.packed_int, blocks, count) + np.float32(scale.offset)
    return scales


def decode(block: QuantFormat, blocks: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each block's weights, given its sub-blocks' scales."""
    if isinstance(block.code, Grid):
        codes = _grid_values(block.code, blocks, block.columns)
    else:
        codes = values_of(block.code, blocks, block.columns)
    weights = scales.repeat(block.sub_block, axis=1) * codes
    if block.minimum:
        weights -= scales_of(block.minimum, blocks, block.sub_blocks).repeat(block.sub_block, axis=1)
    return weights
