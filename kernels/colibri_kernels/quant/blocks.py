"""GGUF's block encodings, each described once, by where its bits lie. NumPy and the kernels both work from this.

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


class QuantFormat(NamedTuple):
    """One of GGUF's quantisation types. A block holds `columns` weights in `nbytes`, and a sub-block shares a scale."""

    columns: int
    nbytes: int
    sub_block: int
    code: PackedInt
    scale: Scale
    minimum: Scale | None = None


def _striped(start: int, stripe: int, width: int) -> Callable[[int], Bits]:
    """`stripe` values lie in the lowest bits of as many bytes, the next in the bits above, and so on to new bytes."""
    each = 8 // width
    return lambda index: Bits(
        start + index // (stripe * each) * stripe + index % stripe, index // stripe % each * width, width
    )


def _packed_int(*parts: Callable[[int], Bits], bias: int = 0, table: Sequence[int] = ()) -> PackedInt:
    return PackedInt(lambda index: [part(index) for part in parts], bias, table)


def _signed_bytes(start: int) -> PackedInt:
    return _packed_int(_striped(start, 1, 8), bias=128)._replace(flip=128)


def _six_bits(start: int, nibble: int) -> PackedInt:
    """Q4_K's scales and minimums. The last four of each take their top bits from the bytes of the first four."""
    return PackedInt(
        lambda sub_block: (
            [Bits(start + sub_block, 0, 6)]
            if sub_block < 4
            else [Bits(8 + sub_block, nibble, 4), Bits(start + sub_block - 4, 6, 2)]
        )
    )


_K_SCALES = (Scale(0, _six_bits(4, 0)), Scale(2, _six_bits(8, 4)))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

QUANT_FORMATS = {
    "q4_0": QuantFormat(32, 18, 32, _packed_int(_striped(2, 16, 4), bias=8), Scale(0)),
    "q5_0": QuantFormat(32, 22, 32, _packed_int(_striped(6, 16, 4), _striped(2, 1, 1), bias=16), Scale(0)),
    "q8_0": QuantFormat(32, 34, 32, _signed_bytes(2), Scale(0)),
    "q2_k": QuantFormat(
        256,
        84,
        16,
        _packed_int(_striped(16, 32, 2)),
        Scale(80, _packed_int(lambda sub_block: Bits(sub_block, 0, 4))),
        Scale(82, _packed_int(lambda sub_block: Bits(sub_block, 4, 4))),
    ),
    "q3_k": QuantFormat(
        256,
        110,
        16,
        _packed_int(_striped(32, 32, 2), _striped(0, 32, 1), bias=4),
        Scale(108, _packed_int(_striped(96, 8, 4), _striped(104, 4, 2), bias=32)),
    ),
    "q4_k": QuantFormat(256, 144, 32, _packed_int(_striped(16, 32, 4)), *_K_SCALES),
    "q5_k": QuantFormat(256, 176, 32, _packed_int(_striped(48, 32, 4), _striped(16, 32, 1)), *_K_SCALES),
    "q6_k": QuantFormat(
        256, 210, 16, _packed_int(_striped(0, 64, 4), _striped(128, 32, 2), bias=32), Scale(208, _signed_bytes(192))
    ),
    "iq4_nl": QuantFormat(32, 18, 32, _packed_int(_striped(2, 16, 4), table=_IQ4), Scale(0)),
    "iq4_xs": QuantFormat(
        256,
        136,
        32,
        _packed_int(_striped(8, 16, 4), table=_IQ4),
        Scale(0, _packed_int(_striped(4, 1, 4), _striped(2, 1, 2), bias=32)),
    ),
    "mxfp4": QuantFormat(32, 17, 32, _packed_int(_striped(1, 16, 4), table=_E2M1_DOUBLED), Scale(0, is_exponent=True)),
}


def _values(packed_int: PackedInt, blocks: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
    values = np.zeros((len(blocks), count), np.int16)
    for index in range(count):
        for byte, lowest, width in reversed(packed_int.parts(index)):
            values[:, index] = values[:, index] << width | blocks[:, byte] >> lowest & 2**width - 1
    return np.asarray(
        np.take(packed_int.table, values) if packed_int.table else (values ^ packed_int.flip) - packed_int.bias,
        np.float32,
    )


def _spread(scale: Scale, block: QuantFormat, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    if scale.is_exponent:
        return np.asarray(np.ldexp(1.0, blocks[:, scale.factor_at, None].astype(int) - 128), np.float32)
    factors = blocks[:, scale.factor_at : scale.factor_at + 2].copy().view(np.float16).astype(np.float32)
    if scale.packed_int is None:
        return factors
    return (factors * _values(scale.packed_int, blocks, block.columns // block.sub_block)).repeat(
        block.sub_block, axis=1
    )


def decode(block: QuantFormat, data: Bytes1D, shape: tuple[int, ...]) -> NDArray[np.float32]:
    blocks = data.reshape(-1, block.nbytes)
    weights = _spread(block.scale, block, blocks) * _values(block.code, blocks, block.columns)
    return (weights - _spread(block.minimum, block, blocks) if block.minimum else weights).reshape(shape)
