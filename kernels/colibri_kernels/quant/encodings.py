"""The table of weight encodings. An encoding's size, its decoder and its kernels all come from its row in `ENCODINGS`.

`kinds.py` makes the rows. A row says where the bits of its integer codes lie, in the terms of `blocks.py`.
"""

from colibri_kernels import KernelError
from colibri_kernels.common.layout import FP8_BLOCK, GROUP, PANEL
from colibri_kernels.quant import kinds
from colibri_kernels.quant.blocks import Bits, Grid, QuantFormat, Scale, in_words, packed, signed_bytes, striped
from colibri_kernels.quant.gguf_types import E2M1_DOUBLED, GGUF_TYPES
from colibri_kernels.quant.kinds import ALL_ROWS, SCALE_BYTES, Encoding

INT3_TILE_BYTES = PANEL * GROUP * 3 // 8 + SCALE_BYTES
INT4_TILE_BYTES = PANEL * GROUP // 2 + SCALE_BYTES
INT8_TILE_BYTES = PANEL * GROUP + SCALE_BYTES
# Fitted by Lloyd's algorithm to Granite's experts, whose weights are bell-shaped like any model's. They round with a
# sixth less squared error than evenly spaced levels. One is held at 0, for padding and for pruned weights.
INT3_LEVELS = (-127, -79, -47, -21, 0, 25, 54, 95)


def _int4_rows(group: int) -> Encoding:
    return kinds.rows("fine_rows4" if group % 64 else "rows4", (2, 1), packed(striped(0, 1, 4), bias=8), group)


def _fp8(scale_rows: int, group: int, scale_type: str) -> Encoding:
    library = "core" if scale_type == "f32" else "fp4_fp8"
    return kinds.rows(f"fp8_{scale_type}", (1, 1), None, group, scale_rows, scale_type, library)


def _gguf(name: str, gguf_type: int, block: QuantFormat) -> Encoding:
    library = "iq" if isinstance(block.code, Grid) else "gguf"
    return kinds.blocks(name, block, library)._replace(gguf_type=gguf_type)


# In an int4 tile, a byte's low nibble belongs to one set of four columns, and its high nibble to the next.
_TILED_NIBBLES = packed(lambda column: Bits(column // 8 * 4 * PANEL + column % 4, column // 4 % 2 * 4, 4), bias=8)
# An int3 tile has two planes of its codes' low two bits, and one of their high bits. A set of four columns lies in the
# low nibbles and the next in the high ones, so that the planes are joined for both at once.
_TILED_LEVELS = packed(
    lambda column: Bits(column // 16 * 4 * PANEL + column % 4, column // 4 % 2 * 4 + column // 8 % 2 * 2, 2),
    lambda column: Bits(8 * PANEL + column % 4, column // 4 % 2 * 4 + column // 8, 1),
    table=INT3_LEVELS * 2,
)
_TILED_BYTES = signed_bytes(0)._replace(parts=lambda column: [Bits(column // 4 * 4 * PANEL + column % 4, 0, 8)])

# FP4 in safetensors. Unlike in a GGUF, a byte holds two neighbours.
_FP4 = packed(striped(0, 1, 4), table=E2M1_DOUBLED)
_SCALE_BYTES = packed(striped(0, 1, 8))
_MXFP4 = QuantFormat(32, 16, 32, _FP4, Scale(_SCALE_BYTES, float_type="halved_e8m0"), has_scales_apart=True)
_NVFP4 = _MXFP4._replace(sub_block=16, scale=Scale(_SCALE_BYTES, float_type="e4m3", gain=1 / 2), has_tensor_scale=True)
# compressed-tensors packs eight codes in an int32, the first lowest. So a byte holds two neighbours here too.
_BF16_SCALES = Scale(packed(in_words(0, 2, [0], 16)), float_type="bf16")
_PACKED_INT4 = QuantFormat(32, 16, 32, packed(striped(0, 1, 4), bias=8), _BF16_SCALES, has_scales_apart=True)

# The rows and the columns that share a scale.
_FP8_LAYOUTS = {"b128": (FP8_BLOCK, FP8_BLOCK), "row": (1, 0), "tensor": (ALL_ROWS, 0)}

ENCODINGS = {
    "f32": kinds.floats("f32", 0),
    "f16": kinds.floats("f16", 1),
    "bf16": kinds.floats("bf16", 30),
    **{f"{name}-transposed-v1": kinds.transposed(name) for name in ("f32", "f16", "bf16")},
    "int3-tile-v1": kinds.tiles("int3", INT3_TILE_BYTES, _TILED_LEVELS)._replace(library="int3"),
    "int4-tile-v1": kinds.tiles("int4", INT4_TILE_BYTES, _TILED_NIBBLES),
    "int8-tile-v1": kinds.tiles("int8", INT8_TILE_BYTES, _TILED_BYTES),
    "int8-row-v1": kinds.rows("rows8", (1, 1), signed_bytes(0)),
    "int4-row-v1": _int4_rows(0),
    **{f"int4-g{group}-v1": _int4_rows(group) for group in (16, 32, 48, 64, 96, 128, 192, 256)},
    "int3-g64-v1": kinds.rows("rows3", (64, 24), packed(striped(0, 1, 2), striped(16, 1, 1), bias=4), 64),
    "int2-row-v1": kinds.rows("rows2", (4, 1), packed(striped(0, 1, 2), bias=2)),
    **{f"fp8-e4m3-{name}-v1": _fp8(*layout, "f32") for name, layout in _FP8_LAYOUTS.items()},
    **{f"fp8-e4m3-{name}-bf16-v1": _fp8(*layout, "bf16") for name, layout in _FP8_LAYOUTS.items()},
    **{f"fp8-e4m3-{name}-f16-v1": _fp8(*layout, "f16") for name, layout in _FP8_LAYOUTS.items()},
    "fp8-e4m3-b128-e8m0-v1": _fp8(FP8_BLOCK, FP8_BLOCK, "e8m0"),
    "mxfp8-v1": _fp8(1, 32, "e8m0"),
    "mxfp4-v1": kinds.blocks("mxfp4_rows", _MXFP4, "fp4_fp8"),
    "nvfp4-v1": kinds.blocks("nvfp4_rows", _NVFP4, "fp4_fp8", tensor_scale_power=1),
    "nvfp4-divided-v1": kinds.blocks("nvfp4_rows", _NVFP4, "fp4_fp8", tensor_scale_power=-1),
    "nvfp4-ratio-v1": kinds.blocks("nvfp4_rows", _NVFP4, "fp4_fp8", tensor_scale_power=1, has_denominator=True),
    "int4-g32-bf16-v1": kinds.blocks("packed_int4", _PACKED_INT4, "fp4_fp8"),
    **{f"gguf-{name}-v1": _gguf(name, number, block) for (name, number), block in GGUF_TYPES.items()},
    "gguf-nvfp4-scaled-v1": kinds.blocks("nvfp4", GGUF_TYPES["nvfp4", 40], "gguf", tensor_scale_power=1),
}


def encoding_named(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise KernelError(f"weights encoded as {name} are not supported. Supported: {', '.join(ENCODINGS)}")
    return ENCODINGS[name]


def encodings_in(library: str) -> list[Encoding]:
    """One encoding for each set of CPU kernels in this library."""
    return list({each.kernels: each for each in ENCODINGS.values() if each.library == library}.values())
