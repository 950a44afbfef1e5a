"""Pairing a checkpoint's FP8, FP4 and int4 matrices with their scales, which are tensors of their own.

Formats mix within a checkpoint, so each matrix is known by its tensors' types and shapes, and not by the config.
"""

import math
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from colibri_kernels.common.layout import FP8_BLOCK, GROUP, ceil_div
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FLOATS, Tensor
from colibrid.ipc.protocol import DENOMINATOR, SCALES, TENSOR_SCALE

FP8 = "fp8-e4m3-b128-v1"
PACKED_INT4 = "int4-g32-bf16-v1"
USE_THE_ORIGINAL = "Use the unquantised (BF16) model that it was made from, which `colibrid pull` quantises, or a GGUF"

# What a quantised module's tensors are called, by transformers, compressed-tensors, ModelOpt and DeepSeek.
_CODE_NAMES = ("weight", "weight_packed")
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
_TENSOR_SCALE_NAMES = {"weight_scale_2": "nvfp4-v1", "weight_global_scale": "nvfp4-divided-v1"}
_SHAPE_NAME = "weight_shape"  # of packed integers. Where rows are whole groups, it only repeats what the codes show
# These say how other engines may round activations and KV state. Ours keep more precision than that.
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale")
# What follows the name of a stack of experts in those of its tensors, in Inkling 2, and our suffixes for them.
_INKLING_SUFFIXES = {"": "", "_scale": SCALES, "_amax": TENSOR_SCALE, "_outer_scale_denominator": DENOMINATOR}
_E8M0 = ("u8", "f8_e8m0")
_SCALE_TYPES = {"f32": "", "bf16": "-bf16", "f16": "-f16"}


def block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(ceil_div(size, FP8_BLOCK) for size in shape)


def _fp8_encoding(shape: tuple[int, int], scales: Tensor) -> str | None:
    rows, columns = shape
    if scales.encoding in _E8M0:
        by_shape = {block_counts(shape): "fp8-e4m3-b128-e8m0-v1", (rows, ceil_div(columns, 32)): "mxfp8-v1"}
        return by_shape.get(scales.shape)
    layouts = {(): "tensor", (1,): "tensor", (1, 1): "tensor", (rows,): "row", (rows, 1): "row"}
    high, wide = block_counts(shape)
    layout = "b128" if scales.shape in ((high, wide), (high, 1, wide, 1)) else layouts.get(scales.shape)
    return f"fp8-e4m3-{layout}{_SCALE_TYPES[scales.encoding]}-v1" if layout and scales.encoding in FLOATS else None


def _fp4_encoding(shape: tuple[int, int], scales: Tensor, tensor_scale_name: str | None) -> str | None:
    rows, columns = shape
    if columns % GROUP:
        return None
    if tensor_scale_name:
        is_nvfp4 = (scales.encoding, scales.shape) == ("f8_e4m3", (rows, columns // 16))
        return _TENSOR_SCALE_NAMES[tensor_scale_name] if is_nvfp4 else None
    return "mxfp4-v1" if scales.encoding in _E8M0 and scales.shape == (rows, columns // 32) else None


def _refuse(module: str, parts: dict[str, Tensor], folder: Path) -> NoReturn:
    listed = ", ".join(f"{name} {part.encoding.upper()} {part.shape}" for name, part in parts.items())
    file = next(iter(parts.values())).file
    raise ColibriError(
        f"{module} in {folder / file} is quantised in a way that is not supported, or its scales are missing. It has: "
        f"{listed:.400}. FP8 needs scales by tensor, row, 32 columns or {FP8_BLOCK} by {FP8_BLOCK}. MXFP4 and "
        f"NVFP4 need rows of whole groups of {GROUP}. Int4 needs a BF16 scale for each such group, and no zero point "
        f"or g_idx. {USE_THE_ORIGINAL}"
    )


def _paired(module: str, parts: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """A quantised module's matrix and scales, by our suffixes."""
    kinds = (_CODE_NAMES, _SCALE_NAMES, _TENSOR_SCALE_NAMES)
    found = [next((name for name in names if name in parts), None) for names in kinds]
    codes, scales, tensor_scale = (parts[name] if name else None for name in found)
    # Any other tensor, such as a zero point or a scale for each column, would change the weights.
    if not codes or not scales or len(codes.shape) != 2 or parts.keys() - {*found, _SHAPE_NAME}:
        _refuse(module, parts, folder)
    if tensor_scale and (tensor_scale.encoding, math.prod(tensor_scale.shape)) != ("f32", 1):
        _refuse(module, parts, folder)
    rows, columns = codes.shape
    encoding = None
    if codes.encoding == "f8_e4m3" and not tensor_scale:
        encoding = _fp8_encoding((rows, columns), scales)
    elif codes.encoding in ("u8", "i8"):
        columns *= 2
        encoding = _fp4_encoding((rows, columns), scales, found[2])
    elif codes.encoding == "i32" and not tensor_scale:
        columns *= 8
        is_int4 = not columns % GROUP and (scales.encoding, scales.shape) == ("bf16", (rows, columns // GROUP))
        encoding = PACKED_INT4 if is_int4 else None
    if not encoding:
        _refuse(module, parts, folder)
    paired = {"": Tensor(encoding, (rows, columns), codes.file, codes.offset, codes.nbytes), SCALES: scales}
    return paired | ({TENSOR_SCALE: tensor_scale} if tensor_scale else {})


def _is_quantised(parts: dict[str, Tensor]) -> bool:
    is_fp8 = "weight" in parts and parts["weight"].encoding == "f8_e4m3"
    is_bytes = "weight" in parts and parts["weight"].encoding in ("u8", "i8")
    return is_fp8 or (is_bytes and "scale" in parts) or any(name.startswith("weight_") for name in parts)


def _pair_gpt_oss_stacks(tensors: dict[str, Tensor], folder: Path) -> None:
    """gpt-oss's MXFP4 experts: `NAME_blocks` is [expert, row, group, 16 bytes], beside `NAME_scales`."""
    for stack in [name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")]:
        parts = {last: tensors.pop(stack + last) for last in ("_blocks", "_scales") if stack + last in tensors}
        blocks, scales = parts["_blocks"], parts.get("_scales")
        is_mxfp4 = blocks.encoding == "u8" and len(blocks.shape) == 4 and blocks.shape[3] == GROUP // 2
        if not (is_mxfp4 and scales and scales.encoding in _E8M0 and scales.shape == blocks.shape[:3]):
            _refuse(stack, parts, folder)
        experts, rows, groups = scales.shape
        tensors[stack] = replace(blocks, encoding="mxfp4-v1", shape=(experts, rows, groups * GROUP))
        tensors[stack + SCALES] = scales


def _inkling_matrices(parts: dict[str, Tensor]) -> Tensor | None:
    """The stack with its encoding and true shape. An expert's tensor scale is its `_amax` over the denominator."""
    codes, scales = parts[""], parts["_scale"]
    experts, rows, width = codes.shape
    if parts.keys() == {"", "_scale"}:
        is_mxfp8 = codes.encoding == "f8_e4m3" and scales.encoding in _E8M0
        fits = scales.shape == (experts, rows, ceil_div(width, 32))
        return replace(codes, encoding="mxfp8-v1") if is_mxfp8 and fits else None
    if parts.keys() != _INKLING_SUFFIXES.keys():
        return None
    columns = 2 * width
    amax, denominator = parts["_amax"], parts["_outer_scale_denominator"]
    is_nvfp4 = [each.encoding for each in (codes, scales, amax, denominator)] == ["u8", "f8_e4m3", "f32", "f32"]
    fits = not columns % GROUP and scales.shape == (experts, rows, columns // 16)
    is_by_expert = amax.shape == (experts,) and denominator.shape in ((), (1,), (experts,))
    stack = replace(codes, encoding="nvfp4-ratio-v1", shape=(experts, rows, columns))
    return stack if is_nvfp4 and fits and is_by_expert else None


def _pair_inkling_stacks(tensors: dict[str, Tensor], folder: Path) -> None:
    """Inkling 2's experts, in NVFP4 or MXFP8. Its hf_quant_config.json may misstate their blocks, and is not read."""
    for stack in [name for name, tensor in tensors.items() if len(tensor.shape) == 3 and f"{name}_scale" in tensors]:
        parts = {last: tensors.pop(stack + last) for last in _INKLING_SUFFIXES if stack + last in tensors}
        matrices = _inkling_matrices(parts)
        if not matrices:
            _refuse(stack, {stack.rpartition(".")[2] + last: part for last, part in parts.items()}, folder)
        tensors |= {stack + _INKLING_SUFFIXES[last]: part for last, part in (parts | {"": matrices}).items()}


def pair_scales(tensors: dict[str, Tensor], folder: Path) -> None:
    """Give each quantised matrix its encoding and its true shape, and its scales our names."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in list(tensors.items()):
        module, _, last = name.rpartition(".")
        if last in ACTIVATION_SCALES:
            del tensors[name]
        elif last != "bias":
            modules.setdefault(module, {})[last] = tensor
    for module, parts in modules.items():
        if _is_quantised(parts):
            paired = _paired(module, parts, folder)
            for last in parts.keys() - {"weight"}:
                del tensors[f"{module}.{last}"]
            tensors |= {f"{module}.weight{suffix}": tensor for suffix, tensor in paired.items()}
    _pair_gpt_oss_stacks(tensors, folder)
    _pair_inkling_stacks(tensors, folder)
