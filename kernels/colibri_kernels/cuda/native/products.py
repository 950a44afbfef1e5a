"""What all matrix products share: how a block of threads finds its tile, and how it writes a result.

`block_z` is the part (see `abi.py`), and `block_y` counts its rows. `block_x` counts tokens, so that the blocks that
read the same weights run together. For experts it counts the items of a work list instead.
"""

from collections.abc import Callable
from typing import NamedTuple

from colibri_kernels.common.layout import WORK_FIRST, WORK_KIND, WORK_SLOT, WORK_TOKENS, WORK_WORDS
from colibri_kernels.cuda.abi import (
    CODES,
    COLUMNS,
    DENOMINATOR,
    FIRST_ROW,
    HAS_DENOMINATOR,
    OUT_OFFSET,
    PART_WORDS,
    ROWS,
    SCALE_COLUMNS,
    SCALE_ROWS,
    SCALES,
    TENSOR_SCALE,
    TENSOR_SCALE_POWER,
    WHOLE_ROWS,
    WRITTEN,
    X_OFFSET,
)
from colibri_kernels.cuda.native.instructions import ONE, ZERO, divide, fma
from colibri_kernels.cuda.native.language import Floats, Longs, device
from colibri_kernels.cuda.native.memory import at, block_x, block_y, block_z, floats_at, longs_at


class Matrix(NamedTuple):
    codes: int  # addresses
    scales: int
    columns: int
    scale_rows: int  # that share one of `scales`
    scale_columns: int
    multiplier: float  # the tensor scale, or 1
    divisor: float
    rows: int


class Tile(NamedTuple):
    """Rows and tokens count from the tile's first."""

    matrix: Matrix
    first_row: int
    rows: int  # that exist from there on, which may be more than a tile has, or none
    written: int
    first_token: int
    tokens: int
    x: int
    x_width: int
    x_rows: int  # the address of a list of each token's row in `x`, or 0
    out: Floats
    out_width: int
    is_added: int
    gain: float


@device
def matrix_of(part: Longs, slot: int) -> Matrix:
    power = part[TENSOR_SCALE_POWER]
    tensor_scale = floats_at(slot + part[TENSOR_SCALE])[0] if power else ONE
    if part[HAS_DENOMINATOR]:
        tensor_scale = divide(tensor_scale, floats_at(slot + part[DENOMINATOR])[0])
    return Matrix(
        slot + part[CODES],
        slot + part[SCALES],
        part[COLUMNS],
        part[SCALE_ROWS],
        part[SCALE_COLUMNS],
        tensor_scale if power > 0 else ONE,
        tensor_scale if power < 0 else ONE,
        part[WHOLE_ROWS],
    )


@device
def matrix_row(tile: Tile, row: int) -> int:
    """Past the last row it is the last, so that no load needs a branch."""
    return tile.first_row + min(row, tile.rows - 1)


@device
def activations_at(tile: Tile, token: int) -> int:
    """The address of a token's row of activations. Past the last token it is the last one's."""
    row = tile.first_token + min(token, tile.tokens - 1)
    if tile.x_rows:
        row = longs_at(tile.x_rows)[row]
    return tile.x + 4 * row * tile.x_width


@device
def write_result(tile: Tile, token: int, row: int, total: float) -> None:
    if token < tile.tokens and row < tile.written:
        index = token * tile.out_width + row
        value = total if row < tile.rows else ZERO
        tile.out[index] = fma(value, tile.gain, tile.out[index]) if tile.is_added else value


def product_kernel(tile_rows: int, tile_tokens: int, multiply_tile: Callable[[Tile], None]) -> Callable[..., None]:
    def product(
        parts: Longs,
        all_tokens: int,
        work: int,
        kind: int,
        x: int,
        x_width: int,
        x_rows: int,
        out: int,
        out_width: int,
        is_added: int,
        gain: float,
    ) -> None:
        """If `is_added`, the products are multiplied by `gain` and added to `out`."""
        part = at(parts, block_z() * PART_WORDS)
        top = block_y() * tile_rows
        slot = 0
        first = block_x() * tile_tokens
        tokens = min(tile_tokens, all_tokens - first)
        if work:
            item = at(longs_at(work), block_x() * WORK_WORDS)
            slot = item[WORK_SLOT]
            first = item[WORK_FIRST]
            tokens = item[WORK_TOKENS] if item[WORK_KIND] == kind else 0
        if tokens > 0 and top < part[WRITTEN]:
            results = floats_at(out + 4 * (first * out_width + part[OUT_OFFSET] + top))
            tile = Tile(
                matrix_of(part, slot),
                part[FIRST_ROW] + top,
                part[ROWS] - top,
                part[WRITTEN] - top,
                first,
                tokens,
                x + 4 * part[X_OFFSET],
                x_width,
                x_rows,
                results,
                out_width,
                is_added,
                gain,
            )
            multiply_tile(tile)

    return product
