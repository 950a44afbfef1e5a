"""FP8, FP4 and int4 checkpoints as their makers' tools write them, with `ml_dtypes` and no help from the product."""

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

from tests.support import tiny

_LAYOUTS = {"b128": (128, 128), "row": (1, None), "tensor": (None, None)}
_SCALE_TYPES = {"": np.float32, "-bf16": bfloat16, "-f16": np.float16}
# The rows and the columns that share a scale, and its type.
FP8_FORMS = {
    **{
        f"fp8-e4m3-{name}{suffix}-v1": (*layout, scale_type)
        for name, layout in _LAYOUTS.items()
        for suffix, scale_type in _SCALE_TYPES.items()
    },
    "fp8-e4m3-b128-e8m0-v1": (128, 128, float8_e8m0fnu),
    "mxfp8-v1": (1, 32, float8_e8m0fnu),
}


def _peaks(values, height, width):
    rows, columns = values.shape
    blocks = np.pad(np.abs(values), [(0, -rows % height), (0, -columns % width)])
    return blocks.reshape(len(blocks) // height, height, -1, width).max(axis=(1, 3))


def _rounded(values, scales, height, width, kind, top):
    """The codes, and the values that they stand for."""
    each = scales.repeat(height, axis=0).repeat(width, axis=1)[: len(values), : values.shape[1]]
    codes = (values / each).clip(-top, top).astype(kind)
    return codes, codes.astype(np.float32) * each


def _two_to_a_byte(codes):
    nibbles = codes.view(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def quantise_fp8(values, encoding):
    """The codes, the scales, and the values that they stand for."""
    height, width, scale_type = FP8_FORMS[encoding]
    height, width = height or len(values), width or values.shape[1]
    scales = np.maximum(_peaks(values, height, width) / 448, 1e-7).astype(np.float32).astype(scale_type)
    codes, decoded = _rounded(values, scales.astype(np.float32), height, width, float8_e4m3fn, 448)
    return codes, scales, decoded


def quantise_fp4(values, encoding):
    """The packed codes, the scales, any tensor scale, and the values that they stand for."""
    width = 32 if encoding == "mxfp4-v1" else 16
    wanted = (np.maximum(_peaks(values, 1, width), 1e-7) / 6).astype(np.float32)
    if encoding == "mxfp4-v1":
        scales, tensor_scale = wanted.astype(float8_e8m0fnu), None
        in_all = scales.astype(np.float32)
    else:
        scales = np.maximum(wanted * (448 / wanted.max()), 2**-9).astype(float8_e4m3fn)
        is_divided = encoding == "nvfp4-divided-v1"
        tensor_scale = np.array(448 / wanted.max() if is_divided else wanted.max() / 448, np.float32)
        in_all = (np.divide if is_divided else np.multiply)(scales.astype(np.float32), tensor_scale)
    codes, decoded = _rounded(values, in_all, 1, width, float4_e2m1fn, 6)
    return _two_to_a_byte(codes), scales, tensor_scale, decoded


def quantise_int4(values):
    """As compressed-tensors packs it: the codes, the scales, the shape, and the values that they stand for."""
    scales = (np.maximum(_peaks(values, 1, 32), 1e-3) / 7.5).astype(bfloat16)
    each = scales.astype(np.float32).repeat(32, axis=1)
    codes = np.rint(values / each).clip(-8, 7).astype(np.int64)
    words = ((codes + 8).reshape(len(values), -1, 8) << np.arange(0, 32, 4)).sum(axis=2).astype(np.uint32)
    return words.view(np.int32), scales, np.array(values.shape, np.int32), codes.astype(np.float32) * each


NVFP4_DENOMINATOR = 6 * 448  # the largest code times the largest scale


def quantise_stack(name, stack, scheme):
    """A stack of experts, [expert, row, column], as Inkling 2 is released: in "nvfp4" or "mxfp8".

    Returns its tensors by name, and the values that they stand for. NVFP4 needs a multiple of 32 columns.
    """
    experts, rows, columns = stack.shape
    flat = stack.reshape(-1, columns).astype(np.float32)
    if scheme == "mxfp8":
        codes, scales, decoded = quantise_fp8(flat, "mxfp8-v1")
        scales, more = scales.view(np.uint8), {}
    else:
        amax = np.abs(flat).reshape(experts, -1).max(axis=1)
        denominator = np.array([NVFP4_DENOMINATOR], np.float32)
        factors = (amax / denominator).repeat(rows)[:, None]
        scales = (_peaks(flat, 1, 16) / 6 / factors).clip(2**-9, 448).astype(float8_e4m3fn)
        nibbles, decoded = _rounded(flat, scales.astype(np.float32) * factors, 1, 16, float4_e2m1fn, 6)
        codes = _two_to_a_byte(nibbles)
        more = {f"{name}_amax": amax, f"{name}_outer_scale_denominator": denominator}
    tensors = {name: codes.reshape(experts, rows, -1), f"{name}_scale": scales.reshape(experts, rows, -1)}
    return tensors | more, decoded.reshape(stack.shape)


def _config(method, **options):
    return {"quant_method": method, **options}


def _compressed(kind):
    return _config("compressed-tensors", format=kind, ignore=["lm_head"], transform_config={}, sparsity_config={})


def packed_config(**changes):
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32, "actorder": None}
    groups = {"group_0": {"targets": ["Linear"], "input_activations": None, "weights": weights | changes}}
    return _compressed("pack-quantized") | {"config_groups": groups}


# Each maker's form: our encoding, its quantization_config, and its names for codes, scales and any third tensor.
FORMS = {
    "modelopt-nvfp4": ("nvfp4-v1", _config("modelopt", quant_algo="NVFP4"), "weight weight_scale weight_scale_2"),
    "nvfp4": (
        "nvfp4-divided-v1",
        _compressed("nvfp4-pack-quantized"),
        "weight_packed weight_scale weight_global_scale",
    ),
    "mxfp4": ("mxfp4-v1", _compressed("mxfp4-pack-quantized"), "weight_packed weight_scale"),
    "int4": ("int4-g32-bf16-v1", packed_config(), "weight_packed weight_scale weight_shape"),
    "deepseek-fp4": ("mxfp4-v1", _config("fp8", expert_dtype="fp4"), "weight scale"),
    "deepseek-fp8": ("fp8-e4m3-b128-e8m0-v1", _config("fp8", scale_fmt="ue8m0"), "weight scale"),
    "mxfp8": ("mxfp8-v1", _compressed("mxfp8-quantized"), "weight weight_scale"),
    "fp8-channel": ("fp8-e4m3-row-bf16-v1", _compressed("float-quantized"), "weight weight_scale"),
    "fp8-block": ("fp8-e4m3-b128-bf16-v1", _compressed("float-quantized"), "weight weight_scale"),
    "modelopt-block": ("fp8-e4m3-b128-v1", {"quant_library": "modelopt"}, "weight weight_scale"),
    "fp8-tensor": ("fp8-e4m3-tensor-v1", _config("fp8", activation_scheme="static"), "weight weight_scale"),
}
# Every expert is chosen, since rounded activations would flip a choice now and then.
SIZES = tiny.REFERENCES["qwen3"] | {"hidden_size": 160, "moe_intermediate_size": 288, "head_dim": 32}
SIZES |= {"num_local_experts": 3, "num_experts_per_tok": 3}


def _stored(values, form):
    encoding, _, names = FORMS[form]
    quantise = quantise_fp8 if encoding in FP8_FORMS else quantise_fp4
    codes, scales, *rest, decoded = quantise_int4(values) if form == "int4" else quantise(values, encoding)
    if form == "deepseek-fp4":
        codes = codes.view(np.int8)
    elif scales.dtype == float8_e8m0fnu and form != "deepseek-fp8":
        scales = scales.view(np.uint8)
    elif form == "modelopt-block":
        scales = scales[:, None, :, None]
    elif form == "fp8-tensor":
        scales = scales.reshape(())
    tensors = dict(zip(names.split(), [codes, scales, *rest], strict=False))
    return tensors | {"input_scale": np.ones(1, np.float32)}, decoded


def write_quantised(folder, form, edit=None, shards=3, **changes):
    """Returns the values that it holds. A matrix and its scales lie in different shards."""
    decoded = {}

    def quantise(weights):
        for name, values in list(weights.items()):
            decoded[name] = values
            if name.endswith("_proj.weight"):
                tensors, decoded[name] = _stored(weights.pop(name), form)
                weights |= {name.removesuffix("weight") + last: tensor for last, tensor in tensors.items()}
        if edit:
            edit(weights)

    tiny.write_model(folder, edit=quantise, shards=shards, **SIZES | {"quantization_config": FORMS[form][1]} | changes)
    return decoded
