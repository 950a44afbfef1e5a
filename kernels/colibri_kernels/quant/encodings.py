"""The table of weight encodings. An encoding's size, its decoder and its kernels all come from its row in `ENCODINGS`.

A row is made by the function for its kind:

- `_floats`: the values themselves, row by row.
- `_tiles`: our own. A matrix is padded with zeros and cut into tiles of 32 rows by 32 columns, stored row of tiles by
  row of tiles. A tile holds its codes four columns at a time, for all its rows, and then one float16 scale per row. So
  lane r of every vector belongs to row r, and a product needs no sum across lanes.
- `_rows`: codes row by row, with their float32 scales in a tensor apart. For `decode`, the scales follow the codes.
- `_gguf`: GGUF's blocks, which need no code but their row.

A row says where the bits of its integer codes lie, in the terms of `blocks.py`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from colibri_kernels import KernelError
from colibri_kernels.common.layout import FP8_BLOCK, GROUP, PANEL, Bytes1D, ceil_div, padded
from colibri_kernels.quant import blocks
from colibri_kernels.quant.blocks import Bits, PackedInt, QuantFormat, Scale, packed, signed_bytes, six_bits, striped

SCALE_BYTES = 2 * PANEL
INT4_TILE_BYTES = PANEL * GROUP // 2 + SCALE_BYTES
INT8_TILE_BYTES = PANEL * GROUP + SCALE_BYTES

Shape = tuple[int, ...]


class Encoding(NamedTuple):
    kernels: str  # the prefix of its compiled functions for the CPU, and the name of its library for the GPU
    quantised: bool
    nbytes: Callable[[Shape], int]
    decode: Callable[[Bytes1D, Shape], NDArray[np.float32]]
    unit: tuple[int, int] = (0, 0)  # unless it is tiled, a row is whole units of so many columns in so many bytes
    scale_bytes: Callable[[Shape], int] = lambda _: 0  # those of `nbytes` that are stored apart
    group: int = 0  # columns that share one of those scales, if not a whole row
    library: str = "core"  # of compiled code that holds its CPU kernels
    gguf_type: int | None = None  # its number in a GGUF file, where its name is that of its `kernels`
    block: QuantFormat | None = None  # where the bits of a GGUF block lie
    code: PackedInt | None = None  # where the integer codes of a unit lie, or those of a tile's first row
    tile_bytes: int = 0


def _floats(name: str, gguf_type: int, item_bytes: int, widen: Callable[[Bytes1D], NDArray[np.float32]]) -> Encoding:
    def nbytes(shape: Shape) -> int:
        return math.prod(shape) * item_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        return widen(data).reshape(shape)

    return Encoding(name, False, nbytes, decode, (1, item_bytes), gguf_type=gguf_type)


def _tiles(kernels: str, tile_bytes: int, code: PackedInt) -> Encoding:
    def nbytes(shape: Shape) -> int:
        rows, columns = shape
        return padded(rows) // PANEL * (padded(columns) // GROUP) * tile_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        tiles = data.reshape(-1, tile_bytes)
        # Each row's codes lie 4 bytes after those of the row before.
        by_row = sliding_window_view(tiles, tile_bytes - SCALE_BYTES - 4 * (PANEL - 1), axis=1)[:, : 4 * PANEL : 4]
        scales = tiles[:, -SCALE_BYTES:].view(np.float16).astype(np.float32)
        values = blocks.values_of(code, by_row, GROUP) * scales[:, :, None]
        panels = values.reshape(padded(rows) // PANEL, -1, PANEL, GROUP)
        return np.ascontiguousarray(panels.swapaxes(1, 2).reshape(padded(rows), -1)[:rows, :columns])

    return Encoding(kernels, True, nbytes, decode, code=code, tile_bytes=tile_bytes)


def _rows(kernels: str, unit: tuple[int, int], code: PackedInt | None, group: int = 0, scale_rows: int = 1) -> Encoding:
    """Each row is whole units; `unit` is the columns and the bytes in one. With no `code`, the codes are FP8."""
    unit_columns, unit_bytes = unit

    def scale_bytes(shape: Shape) -> int:
        return 4 * ceil_div(shape[0], scale_rows) * ceil_div(shape[1], group or shape[1])

    def nbytes(shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], unit_columns) * unit_bytes + scale_bytes(shape)

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        end = len(data) - scale_bytes(shape)
        units = data[:end].reshape(-1, unit_bytes)
        unpacked = blocks.values_of(code, units, unit_columns) if code else _unpack_e4m3(units)
        codes = unpacked.reshape(rows, -1)[:, :columns]
        scales = data[end:].view(np.float32).reshape(ceil_div(rows, scale_rows), -1)
        spread = scales.repeat(scale_rows, axis=0).repeat(group or columns, axis=1)[:rows, :columns]
        return np.asarray(codes * spread, np.float32)

    library = "core" if kernels == "fp8" else "containers"
    return Encoding(kernels, True, nbytes, decode, unit, scale_bytes, group, library, code=code)


def _int4_rows(group: int) -> Encoding:
    return _rows("fine_rows4" if group % 64 else "rows4", (2, 1), packed(striped(0, 1, 4), bias=8), group)


def _unpack_e4m3(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    import ml_dtypes

    return np.asarray(codes.view(ml_dtypes.float8_e4m3fn), np.float32)


def _gguf(name: str, gguf_type: int, block: QuantFormat) -> dict[str, Encoding]:
    def nbytes(shape: Shape) -> int:
        if shape[-1] % block.columns:
            raise KernelError(f"a row of {name.upper()} is whole blocks of {block.columns} values, not {shape[-1]}")
        return math.prod(shape) // block.columns * block.nbytes

    encoding = Encoding(
        name,
        True,
        nbytes,
        functools.partial(blocks.decode, block),
        (block.columns, block.nbytes),
        library="gguf",
        gguf_type=gguf_type,
        block=block,
    )
    return {f"gguf-{name}-v1": encoding}


# In an int4 tile, a byte's low nibble belongs to one set of four columns, and its high nibble to the next.
_TILED_NIBBLES = packed(lambda column: Bits(column // 8 * 4 * PANEL + column % 4, column // 4 % 2 * 4, 4), bias=8)
_TILED_BYTES = signed_bytes(0)._replace(parts=lambda column: [Bits(column // 4 * 4 * PANEL + column % 4, 0, 8)])
_K_SCALES = (Scale(0, six_bits(4, 0)), Scale(2, six_bits(8, 4)))
_ADDED_MINIMUM = Scale(2, sign=-1)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

ENCODINGS = {
    "f32": _floats("f32", 0, 4, lambda data: data.view(np.float32).copy()),
    "f16": _floats("f16", 1, 2, lambda data: data.view(np.float16).astype(np.float32)),
    "bf16": _floats("bf16", 30, 2, lambda data: (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)),
    "int4-tile-v1": _tiles("int4", INT4_TILE_BYTES, _TILED_NIBBLES),
    "int8-tile-v1": _tiles("int8", INT8_TILE_BYTES, _TILED_BYTES),
    "int8-row-v1": _rows("rows8", (1, 1), signed_bytes(0)),
    "int4-row-v1": _int4_rows(0),
    **{f"int4-g{group}-v1": _int4_rows(group) for group in (16, 32, 48, 64, 96, 128, 192, 256)},
    "int3-g64-v1": _rows("rows3", (64, 24), packed(striped(0, 1, 2), striped(16, 1, 1), bias=4), 64),
    "int2-row-v1": _rows("rows2", (4, 1), packed(striped(0, 1, 2), bias=2)),
    "fp8-e4m3-b128-v1": _rows("fp8", (1, 1), None, FP8_BLOCK, FP8_BLOCK),
    # GGUF's name and number, and then: a block's columns and bytes, a sub-block's columns, codes, scale and minimum.
    **_gguf("q4_0", 2, QuantFormat(32, 18, 32, packed(striped(2, 16, 4), bias=8), Scale(0))),
    **_gguf("q4_1", 3, QuantFormat(32, 20, 32, packed(striped(4, 16, 4)), Scale(0), _ADDED_MINIMUM)),
    **_gguf("q5_0", 6, QuantFormat(32, 22, 32, packed(striped(6, 16, 4), striped(2, 1, 1), bias=16), Scale(0))),
    **_gguf("q5_1", 7, QuantFormat(32, 24, 32, packed(striped(8, 16, 4), striped(4, 1, 1)), Scale(0), _ADDED_MINIMUM)),
    **_gguf("q8_0", 8, QuantFormat(32, 34, 32, signed_bytes(2), Scale(0))),
    **_gguf(
        "q2_k",
        10,
        QuantFormat(
            columns=256,
            nbytes=84,
            sub_block=16,
            code=packed(striped(16, 32, 2)),
            scale=Scale(80, packed(lambda sub_block: Bits(sub_block, 0, 4))),
            minimum=Scale(82, packed(lambda sub_block: Bits(sub_block, 4, 4))),
        ),
    ),
    **_gguf(
        "q3_k",
        11,
        QuantFormat(
            columns=256,
            nbytes=110,
            sub_block=16,
            code=packed(striped(32, 32, 2), striped(0, 32, 1), bias=4),
            scale=Scale(108, packed(striped(96, 8, 4), striped(104, 4, 2), bias=32)),
        ),
    ),
    **_gguf("q4_k", 12, QuantFormat(256, 144, 32, packed(striped(16, 32, 4)), *_K_SCALES)),
    **_gguf("q5_k", 13, QuantFormat(256, 176, 32, packed(striped(48, 32, 4), striped(16, 32, 1)), *_K_SCALES)),
    **_gguf(
        "q6_k",
        14,
        QuantFormat(
            columns=256,
            nbytes=210,
            sub_block=16,
            code=packed(striped(0, 64, 4), striped(128, 32, 2), bias=32),
            scale=Scale(208, signed_bytes(192)),
        ),
    ),
    **_gguf("iq4_nl", 20, QuantFormat(32, 18, 32, packed(striped(2, 16, 4), table=_IQ4), Scale(0))),
    **_gguf(
        "iq4_xs",
        23,
        QuantFormat(
            columns=256,
            nbytes=136,
            sub_block=32,
            code=packed(striped(8, 16, 4), table=_IQ4),
            scale=Scale(0, packed(striped(4, 1, 4), striped(2, 1, 2), bias=32)),
        ),
    ),
    **_gguf(
        "mxfp4", 39, QuantFormat(32, 17, 32, packed(striped(1, 16, 4), table=_E2M1_DOUBLED), Scale(0, is_exponent=True))
    ),
}


def encoding_named(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise KernelError(f"weights encoded as {name} are not supported. Supported: {', '.join(ENCODINGS)}")
    return ENCODINGS[name]
