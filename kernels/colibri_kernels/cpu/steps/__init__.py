"""How each kind of work becomes steps of a program: which kernels to call, and over how many work items.

These take arrays and addresses. `lowering.py` calls them for ops, and `pull` and the tests call them directly.
"""

from colibri_kernels.cpu.steps.dense import (
    NO_ROWS,
    Matrix,
    activate,
    add_bias,
    add_scaled,
    apply_gate,
    clear,
    copy,
    embed,
    encode,
    gate,
    gather,
    grouped_linear,
    layer_norm,
    linear,
    norm_slices,
    quantize,
    replace_rows,
    rms_norm,
    soft_cap,
)

__all__ = [
    "NO_ROWS",
    "Matrix",
    "activate",
    "add_bias",
    "add_scaled",
    "apply_gate",
    "clear",
    "copy",
    "embed",
    "encode",
    "gate",
    "gather",
    "grouped_linear",
    "layer_norm",
    "linear",
    "norm_slices",
    "quantize",
    "replace_rows",
    "rms_norm",
    "soft_cap",
]
