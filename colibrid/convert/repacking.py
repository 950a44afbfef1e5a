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


def _int4_panel(codes: ByteRows, scales: NDArray[np.float16]) -> bytes:
    """A word's nibbles go from the order 01234567 to the tile's 04152637, and then rows and columns change places."""
    words = _swapped(_swapped(codes.view(np.uint32), 0x0000FF00, 8), 0x00F000F0, 4)
    tiles = scales.shape[1]
    return np.hstack([each.T.copy().reshape(tiles, -1).view(np.uint8) for each in (words, scales)]).tobytes()


def int4_tiles(codes: ByteRows, scales: NDArray[np.float16]) -> bytes:
    """From pack-quantized int4. It goes by panels, which stay in the CPU's cache."""
    more_rows = [(0, padded(len(codes)) - len(codes)), (0, 0)]
    codes, scales = np.pad(codes, more_rows, constant_values=_INT4_ZEROS), np.pad(scales, more_rows)
    panels = (slice(first, first + PANEL) for first in range(0, len(codes), PANEL))
    return b"".join(_int4_panel(codes[rows], scales[rows]) for rows in panels)
