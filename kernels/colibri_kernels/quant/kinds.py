"""What a row of the table of encodings holds, and a function that makes the rows of each kind.

- `floats`: the values themselves, row by row.
- `transposed`: the same, column by column.
- `tiles`: our own. A matrix is padded with zeros and cut into tiles of 32 rows by 32 columns, stored row of tiles by
  row of tiles. A tile holds its codes four columns at a time, for all its rows, and then one float16 scale per row. So
  lane r of every vector belongs to row r, and a product needs no sum across lanes.
- `rows`: integers or FP8 row by row, with their scales in a tensor apart.
- `blocks`: GGUF's types, FP4 and pack-quantized int4, which need no code but their `QuantFormat`.

For `decode`, scales that lie apart follow the codes, and then come any tensor scale and its denominator.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from colibri_kernels import KernelError
from colibri_kernels.common.layout import GROUP, PANEL, Bytes1D, ceil_div, padded
from colibri_kernels.quant.blocks import PackedInt, QuantFormat, scales_of, values_of
from colibri_kernels.quant.blocks import decode as decode_blocks
from colibri_kernels.quant.float_types import ITEM_BYTES, read_floats

SCALE_BYTES = 2 * PANEL  # of a tile
ALL_ROWS = 1 << 30

Shape = tuple[int, ...]


class Encoding(NamedTuple):
    kernels: str  # the prefix of its compiled functions for the CPU, and the name of its library for the GPU
    quantised: bool
    nbytes: Callable[[Shape], int]
    decode: Callable[[Bytes1D, Shape], NDArray[np.float32]]
    unit: tuple[int, int] = (0, 0)  # unless it is tiled, a row is whole units of so many columns in so many bytes
    scale_bytes: Callable[[Shape], int] = lambda _: 0  # those of `nbytes` that are a tensor of scales
    group: int = 0  # columns that share one of those scales, if not a whole row
    scale_rows: int = 1  # and rows
    scale_type: str = "f32"
    tensor_scale_power: int = 0  # 1 if one more float32 multiplies all scales, and -1 if it divides them
    has_denominator: bool = False  # yet another float32, by which that tensor scale is first divided
    library: str = "core"  # of compiled code that holds its CPU kernels
    gguf_type: int | None = None  # its number in a GGUF file, where its name is that of its `kernels`
    block: QuantFormat | None = None  # where the bits of a block lie
    code: PackedInt | None = None  # where the integer codes of a unit lie, or those of a tile's first row
    tile_bytes: int = 0

    def part_bytes(self, shape: Shape) -> tuple[int, ...]:
        """The sizes of a matrix's tensors: its codes, its scales, its tensor scale, and that one's denominator."""
        apart = (self.scale_bytes(shape), 4 * abs(self.tensor_scale_power), 4 * self.has_denominator)
        return (self.nbytes(shape) - sum(apart), *apart)


def floats(float_type: str, gguf_type: int | None) -> Encoding:
    item_bytes = ITEM_BYTES[float_type]

    def nbytes(shape: Shape) -> int:
        return math.prod(shape) * item_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        return read_floats(float_type, data).reshape(shape)

    return Encoding(float_type, False, nbytes, decode, (1, item_bytes), gguf_type=gguf_type)


def transposed(float_type: str) -> Encoding:
    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        return np.ascontiguousarray(read_floats(float_type, data).reshape(shape[::-1]).T)

    kernels = f"{float_type}_transposed"
    return floats(float_type, None)._replace(kernels=kernels, decode=decode, library="transposed")


def tiles(kernels: str, tile_bytes: int, code: PackedInt) -> Encoding:
    def nbytes(shape: Shape) -> int:
        rows, columns = shape
        return padded(rows) // PANEL * (padded(columns) // GROUP) * tile_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        tiles = data.reshape(-1, tile_bytes)
        # Each row's codes lie 4 bytes after those of the row before.
        by_row = sliding_window_view(tiles, tile_bytes - SCALE_BYTES - 4 * (PANEL - 1), axis=1)[:, : 4 * PANEL : 4]
        scales = tiles[:, -SCALE_BYTES:].view(np.float16).astype(np.float32)
        values = values_of(code, by_row, GROUP) * scales[:, :, None]
        panels = values.reshape(padded(rows) // PANEL, -1, PANEL, GROUP)
        return np.ascontiguousarray(panels.swapaxes(1, 2).reshape(padded(rows), -1)[:rows, :columns])

    return Encoding(kernels, True, nbytes, decode, code=code, tile_bytes=tile_bytes)


def rows(
    kernels: str,
    unit: tuple[int, int],
    code: PackedInt | None,
    group: int = 0,
    scale_rows: int = 1,
    scale_type: str = "f32",
    library: str = "containers",
) -> Encoding:
    """Each row is whole units; `unit` is the columns and the bytes in one. With no `code`, the codes are FP8."""
    unit_columns, unit_bytes = unit

    def scale_bytes(shape: Shape) -> int:
        return ITEM_BYTES[scale_type] * ceil_div(shape[0], scale_rows) * ceil_div(shape[1], group or shape[1])

    def nbytes(shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], unit_columns) * unit_bytes + scale_bytes(shape)

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        rows, columns = shape
        end = len(data) - scale_bytes(shape)
        units = data[:end].reshape(-1, unit_bytes)
        unpacked = values_of(code, units, unit_columns) if code else read_floats("e4m3", units)
        codes = unpacked.reshape(rows, -1)[:, :columns]
        scales = read_floats(scale_type, data[end:]).reshape(ceil_div(rows, scale_rows), -1)
        spread = scales[np.arange(rows) // scale_rows].repeat(group or columns, axis=1)[:, :columns]
        return np.asarray(codes * spread, np.float32)

    return Encoding(
        kernels, True, nbytes, decode, unit, scale_bytes, group, scale_rows, scale_type, library=library, code=code
    )


def blocks(
    kernels: str, block: QuantFormat, library: str, tensor_scale_power: int = 0, has_denominator: bool = False
) -> Encoding:
    tensor_scale_bytes = 4 * (abs(tensor_scale_power) + has_denominator)

    def count(shape: Shape) -> int:
        if shape[-1] % block.columns:
            raise KernelError(f"a row of {kernels.upper()} is whole blocks of {block.columns} values, not {shape[-1]}")
        return math.prod(shape) // block.columns

    def scale_bytes(shape: Shape) -> int:
        return count(shape) * block.bytes_apart

    def nbytes(shape: Shape) -> int:
        return count(shape) * block.nbytes + scale_bytes(shape) + tensor_scale_bytes

    def decode(data: Bytes1D, shape: Shape) -> NDArray[np.float32]:
        end = count(shape) * block.nbytes
        stored = data[:end].reshape(-1, block.nbytes)
        holders = data[end : end + scale_bytes(shape)].reshape(len(stored), -1) if block.has_scales_apart else stored
        scales = scales_of(block.scale, holders, block.sub_blocks)
        if tensor_scale_power:
            numbers = read_floats("f32", data[-tensor_scale_bytes:])
            tensor_scale = numbers[0] / numbers[1] if has_denominator else numbers[0]
            scales = scales * tensor_scale if tensor_scale_power > 0 else scales / tensor_scale
        return decode_blocks(block, stored, scales).reshape(shape)

    return Encoding(
        kernels,
        True,
        nbytes,
        decode,
        (block.columns, block.nbytes),
        scale_bytes,
        tensor_scale_power=tensor_scale_power,
        has_denominator=has_denominator,
        library=library,
        block=block,
    )
