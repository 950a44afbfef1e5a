"""The operations that layers are made of. Each adds its steps to a program for the CPU.

The dense ones are named here, and the others are in `attention` and `mixture`. It imports `cpu`, `quant` and `common`.
"""

from colibri_kernels.ops.dense import (
    GELU_TANH,
    SILU,
    Activation,
    Matrix,
    add_bias,
    add_scaled,
    clear,
    copy,
    embed,
    encode,
    gate,
    layer_norm,
    linear,
    norm_slices,
    quantize,
    rms_norm,
    soft_cap,
)

__all__ = [
    "GELU_TANH",
    "SILU",
    "Activation",
    "Matrix",
    "add_bias",
    "add_scaled",
    "clear",
    "copy",
    "embed",
    "encode",
    "gate",
    "layer_norm",
    "linear",
    "norm_slices",
    "quantize",
    "rms_norm",
    "soft_cap",
]
