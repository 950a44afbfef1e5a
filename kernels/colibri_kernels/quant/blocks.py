"""How to describe where the bits of a GGUF block lie, and a decoder that follows such a description.

The descriptions themselves are in the table in `encodings.py`. The CPU's and the GPU's kernels are generated from
them too.

A row is whole blocks. A block is cut into sub-blocks of columns that share a scale:

    weight = (factor * the sub-block's scale) * code - (minimum's factor * the sub-block's minimum)
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import Bytes1D


class Bits(NamedTuple):
    byte: int
    lowest: int
    width: int


class PackedInt(NamedTuple):
    """Where the bits of a small integer lie, for each column or for each sub-block."""

    parts: Callable[[int], list[Bits]]  # the least significant first
    bias: int = 0  # to be subtracted
    table: Sequence[int] = ()  # or else what each of 16 values stands for
    flip: int = 0  # bits to invert first: with a bias of 128, this makes a signed byte


class Scale(NamedTuple):
    factor_at: int  # a float16
    packed_int: PackedInt | None = None
    is_exponent: bool = False  # the factor is one byte instead, e, for 2 ^ (e - 128)
    sign: int = 1  # -1 for a minimum that is added to the weights, and not subtracted


class QuantFormat(NamedTuple):
    """One of GGUF's quantisation types. A block holds `columns` weights in `nbytes`, and a sub-block shares a scale."""

    columns: int
    nbytes: int
    sub_block: int
    code: PackedInt
    scale: Scale
    minimum: Scale | None = None


def striped(start: int, stripe: int, width: int) -> Callable[[int], Bits]:
    """`stripe` values lie in the lowest bits of as many bytes, the next in the bits above, and so on to new bytes."""
    each = 8 // width
    return lambda index: Bits(
        start + index // (stripe * each) * stripe + index % stripe, index // stripe % each * width, width
    )


def packed(*parts: Callable[[int], Bits], bias: int = 0, table: Sequence[int] = ()) -> PackedInt:
    """An integer whose bits lie in these parts, the least significant first."""
    return PackedInt(lambda index: [part(index) for part in parts], bias, table)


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


def values_of(packed_int: PackedInt, blocks: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
    """The first `count` values of each block. A block's bytes lie along the last axis."""
    values = np.zeros((*blocks.shape[:-1], count), np.int16)
    for index in range(count):
        for byte, lowest, width in reversed(packed_int.parts(index)):
            values[..., index] = values[..., index] << width | blocks[..., byte] >> lowest & 2**width - 1
    return np.asarray(
        np.take(packed_int.table, values) if packed_int.table else (values ^ packed_int.flip) - packed_int.bias,
        np.float32,
    )


def _spread(scale: Scale, block: QuantFormat, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    if scale.is_exponent:
        return np.asarray(np.ldexp(1.0, blocks[:, scale.factor_at, None].astype(int) - 128), np.float32)
    factors = blocks[:, scale.factor_at : scale.factor_at + 2].copy().view(np.float16).astype(np.float32)
    factors *= scale.sign
    if scale.packed_int is None:
        return factors
    return (factors * values_of(scale.packed_int, blocks, block.columns // block.sub_block)).repeat(
        block.sub_block, axis=1
    )


def decode(block: QuantFormat, data: Bytes1D, shape: tuple[int, ...]) -> NDArray[np.float32]:
    blocks = data.reshape(-1, block.nbytes)
    weights = _spread(block.scale, block, blocks) * values_of(block.code, blocks, block.columns)
    return (weights - _spread(block.minimum, block, blocks) if block.minimum else weights).reshape(shape)
