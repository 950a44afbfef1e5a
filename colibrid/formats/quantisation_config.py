"""Refusing a `quantization_config` that gives stored weights another meaning than their tensors show."""

from collections.abc import Iterator
from typing import Any

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import shown
from colibrid.formats.families.common.options import Supported
from colibrid.formats.scales import USE_THE_ORIGINAL

_PACKED_INTEGERS = "pack-quantized"
_FLOAT_FORMATS = ("float-quantized", "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
FP8_OPTIONS: Supported = {
    "weight_block_size": ([128, 128], [1, 32]),
    "scale_fmt": ("float", "ue8m0"),  # the second only says that every scale is a power of two
    "expert_dtype": ("fp8", "fp4"),
}
_MODELOPT: Supported = {
    "quant_algo": (
        *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
        *("NVFP4", "W4A16_NVFP4", "MXFP4", "MIXED_PRECISION"),
    )
}
_COMPRESSED_TENSORS: Supported = {
    "format": (*_FLOAT_FORMATS, _PACKED_INTEGERS, "naive-quantized", "mixed-precision"),
    # Weights that were rotated or pruned need steps that we lack.
    **dict.fromkeys(("transform_config", "sparsity_config", "moe_sparsity_config"), ({},)),
}
_METHODS = {
    "fp8": FP8_OPTIONS,
    "mxfp8": FP8_OPTIONS,
    "mxfp4": {},
    "modelopt": _MODELOPT,
    "compressed-tensors": _COMPRESSED_TENSORS,
}
# The `weights` of each of `config_groups`.
_WEIGHTS: Supported = {
    "type": ("float",),
    "num_bits": (4, 8),
    "symmetric": (True,),
    "group_size": (16, 32),
    "block_structure": ([128, 128],),
    "actorder": (False, "weight", "static"),  # the others leave the columns in another order
}
_PACKED_WEIGHTS: Supported = {
    **_WEIGHTS,
    "type": ("int",),
    "num_bits": (4,),
    "strategy": ("group",),
    "group_size": (32,),
}


def _faults(options: object, supported: Supported) -> Iterator[str]:
    for key, value in options.items() if isinstance(options, dict) else ():
        if key in supported and value is not None and value not in supported[key]:
            yield f"sets {key} to {shown(value)}"


def _all_faults(quantisation: Any) -> Iterator[str]:
    if not isinstance(quantisation, dict):
        yield f"sets quantization_config to {shown(quantisation)}"
        return
    method = quantisation.get("quant_method", quantisation.get("quant_library"))  # as ModelOpt once wrote it
    if not isinstance(method, str) or method not in _METHODS:
        yield f"is of a model quantised with {shown(method)}"
        return
    faults = list(_faults(quantisation, _METHODS[method]))
    groups = quantisation.get("config_groups")
    groups = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    if quantisation.get("format") == _PACKED_INTEGERS and not groups:  # an int32 doesn't show how many codes it holds
        faults.append(f"sets format to {shown(_PACKED_INTEGERS)} with no config_groups")
    for group in groups:
        is_packed = (group.get("format") or quantisation.get("format")) == _PACKED_INTEGERS
        faults += _faults(group.get("weights"), _PACKED_WEIGHTS if is_packed else _WEIGHTS)
    yield from (f"is of a model quantised with {method}, and {fault}" for fault in faults)


def check_quantisation(quantisation: object, origin: object) -> None:
    if quantisation is not None and (fault := next(_all_faults(quantisation), None)):
        raise ColibriError(f"{origin} {fault}, which is not supported. {USE_THE_ORIGINAL}")
