"""Moving a 4-bit matrix's codes and scales into the encoding that a converted model keeps it in. No code changes.

Each function takes the codes and the scales as rows of bytes.
"""

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import GROUP
from colibrid.convert.presets import NVFP4_BLOCK

ByteRows = NDArray[np.uint8]

_NVFP4_SUB_BLOCK = 16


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
