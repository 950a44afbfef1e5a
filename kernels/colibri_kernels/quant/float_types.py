"""The types that floats are stored in, as weights or as scales. The kernels widen them in the same way."""

import numpy as np
from numpy.typing import NDArray

ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "e4m3": 1, "ue4m3": 1, "e8m0": 1, "halved_e8m0": 1}


def widen(float_type: str, bits: NDArray[np.integer]) -> NDArray[np.float32]:
    """From the bits of floats to their values."""
    match float_type:
        case "f32":
            return bits.astype(np.uint32).view(np.float32)
        case "bf16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        case "f16":
            return bits.astype(np.uint16).view(np.float16).astype(np.float32)
        case "e4m3":  # a float16 with a smaller exponent. Its two NaNs count as 480, with their signs
            wide = bits.astype(np.uint16)
            return widen("f16", wide >> 7 << 15 | (wide & 127) << 7) * np.float32(256)
        case "ue4m3":  # GGUF's scales have no sign, and one of the NaNs is 0
            return widen("e4m3", np.where(bits == 127, 0, bits & 127))
        case "e8m0":  # its NaN counts as infinity
            return np.asarray(np.where(bits == 0, 1 << 22, bits.astype(np.int32) << 23), np.int32).view(np.float32)
        case "halved_e8m0":  # for codes that are doubled to make integers
            return np.asarray(np.ldexp(1.0, bits.astype(np.int32) - 128), np.float32)
    raise ValueError(float_type)


def read_floats(float_type: str, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    return widen(float_type, data.view(f"<u{ITEM_BYTES[float_type]}"))
