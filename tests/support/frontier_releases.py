"""Tiny DeepSeek V4, GLM-5.3 and Inkling 2 models in the encodings of their releases."""

import numpy as np

from tests.support import tiny
from tests.support.small_floats import quantise_fp4, quantise_fp8, quantise_stack

WHOLE_GROUPS = {"hidden_size": 64}
V4 = tiny.V4_RELEASED | WHOLE_GROUPS | {"moe_intermediate_size": 64}
INKLING = tiny.INKLING | WHOLE_GROUPS | {"intermediate_size": 64, "is_multimodal": True}


def as_v4_is_released(name, values):
    """The tensors that stand for one matrix, and their values. Only compressors, routers and mixers stay BF16."""
    module = name.removesuffix(".weight")
    if ".experts." in name:
        codes, scales, _, decoded = quantise_fp4(values, "mxfp4-v1")
        return {name: codes.view(np.int8), f"{module}.scale": scales}, decoded
    if module.endswith(("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3", "e_proj", "h_proj")):
        codes, scales, decoded = quantise_fp8(values, "fp8-e4m3-b128-e8m0-v1")
        return {name: codes, f"{module}.scale": scales}, decoded
    return {name: values}, values


def as_glm_is_released(name, values):
    if ".mlp." not in name or not name.endswith("_proj.weight"):
        return {name: values}, values
    codes, scales, decoded = quantise_fp8(values, "fp8-e4m3-b128-v1")
    return {name: codes, f"{name}_scale_inv": scales}, decoded


def as_inkling_is_released(name, values):
    if ".experts." not in name:
        return {name: values}, values
    return quantise_stack(name, values, "mxfp8" if ".layers.6." in name else "nvfp4")


RELEASES = {
    "deepseek_v4": (V4, as_v4_is_released),
    "glm5_next": (tiny.GLM5_NEXT | {"is_multimodal": True}, as_glm_is_released),
    "inkling": (INKLING, as_inkling_is_released),
}


def write_release(folder, family, is_decoded=False, **changes):
    """With `is_decoded`, the same values in float32."""
    config, encode = RELEASES[family]

    def edit(weights):
        for name in list(weights):
            stored, values = encode(name, weights.pop(name))
            weights.update({name: values} if is_decoded else stored)

    return tiny.write_model(folder, edit=edit, **config | changes)
