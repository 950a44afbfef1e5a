"""Moving a 4-bit matrix's codes and scales into the encoding that a converted model keeps it in. No code changes.

Each function takes the codes and the scales row by row.
"""

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import GROUP, PANEL, padded
from colibrid.convert.presets import NVFP4_BLOCK

ByteRows = NDArray[np.uint8]

_NVFP4_SUB_BLOCK = 16
_INT4_ZEROS = 0x88


def _halves_paired(codes: ByteRows, sub_block: int) -> ByteRows:
    """A checkpoint's byte holds two neighbours. GGUF's holds a column from each half of a sub-block."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, sub_block // 2)
    return np.asarray(nibbles[:, 0] | nibbles[:, 1] << 4)


def mxfp4_blocks(codes: ByteRows, scales: ByteRows) -> bytes:
    return np.hstack([scales.reshape(-1, 1), _halves_paired(codes, GROUP)]).tobytes()


def nvfp4_blocks(codes: ByteRows, scales: ByteRows) -> bytes:
    """GGUF's scales have no sign, so a negative one's goes to its codes."""
    signed = _halves_paired(codes, _NVFP4_SUB_BLOCK) ^ (scales.reshape(-1, 1) >> 7) * np.uint8(0x88)
    by_block = scales.reshape(-1, NVFP4_BLOCK // _NVFP4_SUB_BLOCK) & 127
    return np.hstack([by_block, signed.reshape(len(by_block), -1)]).tobytes()


def _swapped(words: NDArray[np.uint32], mask: int, distance: int) -> NDArray[np.uint32]:
    """Exchange the bits of `mask` with those that lie `distance` above them."""
    differences = (words ^ words >> distance) & mask
    return np.asarray(words ^ differences ^ differences << distance)


def int4_tiles(codes: ByteRows, scales: NDArray[np.float16]) -> bytes:
    """From pack-quantized int4. A word's nibbles go from the order 01234567 to the tile's 04152637."""
    rows, groups = scales.shape
    more_rows = [(0, padded(rows) - rows), (0, 0)]
    words = np.pad(codes, more_rows, constant_values=_INT4_ZEROS).view(np.uint32)
    words = _swapped(_swapped(words, 0x0000FF00, 8), 0x00F000F0, 4)
    by_tile = (each.reshape(-1, PANEL, each.shape[1]).swapaxes(1, 2) for each in (words, np.pad(scales, more_rows)))
    tiles = padded(rows) // PANEL * groups
    return np.hstack([np.ascontiguousarray(each).reshape(tiles, -1).view(np.uint8) for each in by_tile]).tobytes()
