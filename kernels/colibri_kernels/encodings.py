"""The weight encodings, in plain NumPy: their sizes, and the values that their bytes stand for.

A quantised matrix is padded with zeros and cut into tiles of 32 rows by 32 columns, stored row of tiles by row of
tiles. A tile holds its codes four columns at a time, for all its rows, and then one float16 scale per row. So lane r of
every vector belongs to row r, and a product needs no sum across lanes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_kernels import KernelError
from colibri_kernels.layout import GROUP, PANEL, Bytes1D, padded

SCALE_BYTES = 2 * PANEL
INT4_TILE_BYTES = PANEL * GROUP // 2 + SCALE_BYTES
INT8_TILE_BYTES = PANEL * GROUP + SCALE_BYTES

Shape = tuple[int, ...]


class Encoding(NamedTuple):
    kernels: str  # the prefix of its compiled functions
    quantised: bool
    nbytes: Callable[[Shape], int]
    decode: Callable[[Bytes1D, Shape], NDArray[np.float32]]


def _floats(kernels: str, item_bytes: int, widen: Callable[[Bytes1D], NDArray[np.float32]]) -> Encoding:
    return Encoding(
        kernels, False, lambda shape: math.prod(shape) * item_bytes, lambda data, shape: widen(data).reshape(shape)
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


ENCODINGS = {
    "f32": _floats("f32", 4, lambda data: data.view(np.float32).copy()),
    "f16": _floats("f16", 2, lambda data: data.view(np.float16).astype(np.float32)),
    "bf16": _floats("bf16", 2, lambda data: (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)),
    "int4-tile-v1": _tiles("int4", INT4_TILE_BYTES, _unpack_nibbles),
    "int8-tile-v1": _tiles("int8", INT8_TILE_BYTES, lambda codes: codes.view(np.int8)),
}


def encoding_named(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise KernelError(f"weights encoded as {name} are not supported. Supported: {', '.join(ENCODINGS)}")
    return ENCODINGS[name]
