"""Quantised files as colibri and the FP8 checkpoints publish them, written with no help from the product."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

FP8 = "fp8-e4m3-b128-v1"
GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)
# Bits of a code, and columns that share a scale.
INTEGERS = {
    "int8-row-v1": (8, None),
    "int4-row-v1": (4, None),
    "int2-row-v1": (2, None),
    "int3-g64-v1": (3, 64),
    **{f"int4-g{group}-v1": (4, group) for group in GROUPS},
}


def _pack(fields, bits):
    """Lowest bits first, and every row starts on a byte."""
    each = 8 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % each)]).reshape(len(fields), -1, each)
    return (fields << bits * np.arange(each)).sum(axis=2).astype(np.uint8)


def quantise(values, encoding):
    """The codes' bytes, the scales, and the values that they stand for. The lowest code is used too."""
    (rows, columns), values = values.shape, values.astype(np.float32)
    bits, group = INTEGERS.get(encoding, (8, 128))
    height, group, top = (128, 128, 448) if encoding == FP8 else (1, group or columns, 2 ** (bits - 1))
    blocks = np.pad(np.abs(values), [(0, -rows % height), (0, -columns % group)])
    scales = np.maximum(blocks.reshape(len(blocks) // height, height, -1, group).max(axis=(1, 3)) / top, 1e-8)
    each = scales[np.arange(rows)[:, None] // height, np.arange(columns) // group]
    if encoding == FP8:
        codes = (values / each).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        return codes.view(np.uint8), scales, codes.astype(np.float32) * each
    codes = np.rint(values / each).clip(-top, top - 1).astype(np.int64)
    if bits == 3:
        groups = np.pad(codes + top, [(0, 0), (0, -columns % 64)]).reshape(-1, 64)
        packed = np.hstack([_pack(groups & 3, 2), _pack(groups >> 2, 1)])
    else:
        packed = codes.astype(np.int8).view(np.uint8) if bits == 8 else _pack(codes + top, bits)
    return packed, scales, codes.astype(np.float32) * each


def _is_quantised(name, values):
    return values.ndim == 2 and not name.endswith(".gate.weight")


def write_twin(folder, weights, **changes):
    """A float32 checkpoint of the same values."""
    return tiny.write_model(folder, edit=lambda made: (made.clear(), made.update(weights)), **changes)


def write_container(folder, encoding_of, *, keep=lambda name: True, edit=None, declarations=None, **changes):
    """Returns the values that it holds. Shards are cut without regard to experts, and MTP and indexers lie apart."""
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny.GLM | {"quantization_config": {"quant_method": "fp8"}} | changes
    for name, text in tiny.documents(**config).items():
        (folder / name).write_text(text)
    weights = tiny.tensors(tiny.CONFIG | config)
    files = {}
    if edit:
        edit(weights)
    weights = {name: values for name, values in weights.items() if keep(name)}
    for number, (name, values) in enumerate(weights.items()):
        stored = {name: values}
        if _is_quantised(name, values):
            codes, scales, weights[name] = quantise(values, encoding_of(name))
            stored = {name: codes.ravel(), f"{name}.qs": scales.ravel()}
        is_mtp = name.startswith(f"model.layers.{config['num_hidden_layers']}.")
        kind = "mtp-" if is_mtp else "idx-" if ".indexer." in name else ""
        files.setdefault(f"out-{kind}{0 if kind else number // 70:05}.safetensors", {}).update(stored)
    for file, stored in files.items():
        claims = {name: declared for name, declared in (declarations or {}).items() if name in stored}
        save_file(stored, folder / file, {"colibri.fmt": json.dumps(claims)} if claims else None)
    return weights


def write_fp8(folder, shards=1, scale_type=np.float32, **changes):
    """Returns the values that it holds. With several shards, a matrix and its scales often lie in different ones."""
    decoded = {}

    def edit(weights):
        for name, values in list(weights.items()):
            decoded[name] = weights.pop(name)
            if _is_quantised(name, values) and ".layers." in name:
                codes, scales, _ = quantise(values, FP8)
                codes = codes.view(ml_dtypes.float8_e4m3fn)
                scales = scales.astype(scale_type)
                each = scales.astype(np.float32).repeat(128, axis=0).repeat(128, axis=1)
                decoded[name] = codes.astype(np.float32) * each[: len(codes), : codes.shape[1]]
                weights |= {name: codes, f"{name}_scale_inv": scales}
            else:
                weights[name] = values

    packing = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.write_model(folder, edit=edit, shards=shards, in_order=True, quantization_config=packing, **changes)
    return decoded
