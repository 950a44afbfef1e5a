"""A tiny gpt-oss as it is released, with its experts in MXFP4."""

import numpy as np

from tests.support import tiny
from tests.support.small_floats import quantise_fp4, quantise_stack

SIZES = tiny.GPT_OSS | {"hidden_size": 64, "intermediate_size": 96, "swiglu_limit": 7.0}


def write_mxfp4(folder, is_decoded=False, **changes):
    """With `is_decoded`, the same values as transformers would save them."""

    def edit(weights):
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            stack = 4 * weights.pop(name).swapaxes(1, 2)  # so that the clamp acts at its real limit
            experts, rows, columns = stack.shape
            codes, scales, _, decoded = quantise_fp4(stack.reshape(-1, columns), "mxfp4-v1")
            if is_decoded:
                weights[name] = np.ascontiguousarray(decoded.reshape(stack.shape).swapaxes(1, 2))
            else:
                weights[f"{name}_blocks"] = codes.reshape(experts, rows, -1, 16)
                weights[f"{name}_scales"] = scales.view(np.uint8).reshape(experts, rows, -1)

    quantisation = None if is_decoded else {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return tiny.write_model(folder, edit=edit, **SIZES | {"quantization_config": quantisation} | changes)


def write_stacks(folder, is_decoded=False, edit=None, **changes):
    """With its experts stored as Inkling 2's are: layer 0 in NVFP4, and the rest in MXFP8."""

    def quantise(weights):
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            scheme = "nvfp4" if ".layers.0." in name else "mxfp8"
            tensors, decoded = quantise_stack(name, 4 * weights[name].swapaxes(1, 2), scheme)
            weights |= {name: np.ascontiguousarray(decoded.swapaxes(1, 2))} if is_decoded else tensors
        if edit:
            edit(weights)

    return tiny.write_model(folder, edit=quantise, shards=3, **SIZES | {"intermediate_size": 128} | changes)
