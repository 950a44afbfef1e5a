"""The weight encodings, in plain NumPy: their sizes, and the values that their bytes stand for.

Our own are tiled. A matrix is padded with zeros and cut into tiles of 32 rows by 32 columns, stored row of tiles by row
of tiles. A tile holds its codes four columns at a time, for all its rows, and then one float16 scale per row. So lane r
of every vector belongs to row r, and a product needs no sum across lanes.

GGUF's are in `blocks.py`. The others hold their codes row by row, and their float32 scales in a tensor apart. Here
those follow the codes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels import KernelError
from colibri_kernels.common.layout import FP8_BLOCK, GROUP, PANEL, Bytes1D, ceil_div, padded
from colibri_kernels.quant import blocks

SCALE_BYTES = 2 * PANEL
INT4_TILE_BYTES = PANEL * GROUP // 2 + SCALE_BYTES
INT8_TILE_BYTES = PANEL * GROUP + SCALE_BYTES

Shape = tuple[int, ...]


class Encoding(NamedTuple):
    kernels: str  # the prefix of its compiled functions
    quantised: bool
    nbytes: Callable[[Shape], int]
    decode: Callable[[Bytes1D, Shape], NDArray[np.float32]]
    scale_bytes: Callable[[Shape], int] = lambda _: 0  # those of `nbytes` that are stored apart
    group: int = 0  # columns that share one of those scales, if not a whole row
    library: str = "core"  # of compiled code that holds its kernels


def _floats(kernels: str, element_bytes: int, widen: Callable[[Bytes1D], NDArray[np.float32]]) -> Encoding:
    return Encoding(
        kernels, False, lambda shape: math.prod(shape) * element_bytes, lambda data, shape: widen(data).reshape(shape)
    )


def _tiles(kernels: str, tile_bytes: int, unpack: Callable[[NDArray[np.uint8]], NDArray[Any]]) -> Encoding:
    def nbytes(shape: Shape) -> int:
        rows, columns = shape
        return padded(rows) // PANEL * (padded(columns) // GROUP) * tile_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        tiles = data.reshape(-1, tile_bytes)
        codes = unpack(tiles[:, :-SCALE_BYTES]).reshape(-1, GROUP // 4, PANEL, 4)
        scales = tiles[:, -SCALE_BYTES:].view(np.float16).astype(np.float32)
        values = (codes * scales[:, None, :, None]).reshape(padded(rows) // PANEL, -1, PANEL, 4)
        return np.ascontiguousarray(values.swapaxes(1, 2).reshape(padded(rows), -1)[:rows, :columns])

    return Encoding(kernels, True, nbytes, decode)


def _unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.int8]:
    """A byte's low nibble belongs to one set of four columns, and its high nibble to the next."""
    pairs = packed.reshape(len(packed), -1, 4 * PANEL)
    return np.stack([pairs & 15, pairs >> 4], axis=2).astype(np.int8) - np.int8(8)


def _rows(
    kernels: str,
    unit: tuple[int, int],
    unpack: Callable[[NDArray[np.uint8]], NDArray[Any]],
    group: int = 0,
    scale_rows: int = 1,
) -> Encoding:
    """A row-major encoding. Each row is whole units; `unit` is the columns and the bytes in one."""
    unit_columns, unit_bytes = unit

    def scale_bytes(shape: Shape) -> int:
        return 4 * ceil_div(shape[0], scale_rows) * ceil_div(shape[1], group or shape[1])

    def nbytes(shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], unit_columns) * unit_bytes + scale_bytes(shape)

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        end = len(data) - scale_bytes(shape)
        codes = unpack(data[:end].reshape(-1, unit_bytes)).reshape(rows, -1)[:, :columns]
        scales = data[end:].view(np.float32).reshape(ceil_div(rows, scale_rows), -1)
        spread = scales.repeat(scale_rows, axis=0).repeat(group or columns, axis=1)[:rows, :columns]
        return np.asarray(codes * spread, np.float32)

    return Encoding(kernels, True, nbytes, decode, scale_bytes, group, "core" if kernels == "fp8" else "containers")


def _fields(packed: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    """Split each byte into fields of `bits` bits, the lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return np.asarray(fields, np.int8).reshape(len(packed), -1)


def _int4_rows(group: int) -> Encoding:
    return _rows("fine_rows4" if group % 64 else "rows4", (2, 1), lambda units: _fields(units, 4) - 8, group)


def _unpack_e4m3(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    import ml_dtypes

    return np.asarray(codes.view(ml_dtypes.float8_e4m3fn), np.float32)


def _blocks(name: str, block: blocks.QuantFormat) -> Encoding:
    def nbytes(shape: Shape) -> int:
        if shape[-1] % block.columns:
            raise KernelError(f"a row of {name.upper()} is whole blocks of {block.columns} values, not {shape[-1]}")
        return math.prod(shape) // block.columns * block.nbytes

    return Encoding(name, True, nbytes, functools.partial(blocks.decode, block), library="gguf")


ENCODINGS = {
    "f32": _floats("f32", 4, lambda data: data.view(np.float32).copy()),
    "f16": _floats("f16", 2, lambda data: data.view(np.float16).astype(np.float32)),
    "bf16": _floats("bf16", 2, lambda data: (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)),
    "int4-tile-v1": _tiles("int4", INT4_TILE_BYTES, _unpack_nibbles),
    "int8-tile-v1": _tiles("int8", INT8_TILE_BYTES, lambda codes: codes.view(np.int8)),
    "int8-row-v1": _rows("rows8", (1, 1), lambda units: units.view(np.int8)),
    "int4-row-v1": _int4_rows(0),
    **{f"int4-g{group}-v1": _int4_rows(group) for group in (16, 32, 48, 64, 96, 128, 192, 256)},
    "int3-g64-v1": _rows("rows3", (64, 24), lambda x: _fields(x[:, :16], 2) + 4 * _fields(x[:, 16:], 1) - 4, 64),
    "int2-row-v1": _rows("rows2", (4, 1), lambda units: _fields(units, 2) - 2),
    "fp8-e4m3-b128-v1": _rows("fp8", (1, 1), _unpack_e4m3, FP8_BLOCK, FP8_BLOCK),
    **{f"gguf-{name}-v1": _blocks(name, block) for name, block in blocks.QUANT_FORMATS.items()},
}


def encoding_named(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise KernelError(f"weights encoded as {name} are not supported. Supported: {', '.join(ENCODINGS)}")
    return ENCODINGS[name]
