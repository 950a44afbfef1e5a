"""A few real-size layers of DeepSeek V4, GLM-5.3 and Inkling 2, beside llama.cpp on the same GGUF of random weights.

Each has fewer experts and a smaller vocabulary than its release, so that both engines fit in memory. A token computes
as many experts as it does there. Other matrices are Q8_0, as in the most downloaded files of such models.
"""

from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks import releases
from benchmarks.in_ram import on_one_file, random_file
from benchmarks.matches import play
from benchmarks.random_gguf import Tensor, write_random
from benchmarks.setting import Setting
from tests.support.gguf_files import add_metadata, layout
from tests.support.shapes import shapes

_SMALLER = {"n_routed_experts": 32, "vocab_size": 12288, "num_nextn_predict_layers": 0}
_ONE_LOOPED_BLOCK = {"core_start": 6, "core_end": 12, "num_passes": 3, "gate_rank": 64}
MODELS = {
    "deepseek-v4.gguf": releases.DEEPSEEK_V4_FLASH
    | _SMALLER
    | {"num_hidden_layers": 4, "compress_ratios": [4, 128, 4, 128], "num_hash_layers": 1},
    "glm-5.3.gguf": releases.GLM_5_3_FLASH
    | _SMALLER
    | {"num_hidden_layers": 4, "layer_types": releases.GLM_5_3_FLASH["layer_types"][:4], "first_k_dense_replace": 0},
    "inkling-2.gguf": releases.INKLING_2_MINI
    | _SMALLER
    | {"num_hidden_layers": 12, "layer_types": releases.INKLING_2_MINI["layer_types"][:12]}
    | {"loop_config": _ONE_LOOPED_BLOCK, "unpadded_vocab_size": _SMALLER["vocab_size"]},
}
_NOT_MULTIPLIED = ("conv.", "conv1d", "_ape", "clip", "query", "rel_bias", "gate_inp", "hc_")


def _tensor(name: str, shape: tuple[int, ...], config: releases.Config) -> Tensor:
    if "tid2eid" in name:
        return Tensor(name, Type.I32, shape, constant=config["n_routed_experts"], suffix="")
    if len(shape) == 1:
        constant = -1 if name.endswith("ssm_a") else 1 if "norm" in name else 0.1
        return Tensor(name, Type.F32, shape, constant=constant, suffix="")
    kind = Type.F32 if any(part in name for part in _NOT_MULTIPLIED) else Type.Q8_0
    if "_exps" in name:  # Q5_0 is what llama.cpp's quantiser falls back on
        kind = Type.MXFP4 if config["model_type"] == "deepseek_v4" else Type.Q5_0 if shape[-1] % 256 else Type.Q4_K
    return Tensor(name, kind, shape, 1.0 if name.startswith("token_embd") else 0.3 * shape[-1] ** -0.5, suffix="")


def write(path: Path, config: releases.Config) -> None:
    """The tests' writer names and rearranges the tensors. It needs only their shapes, so matrices take no bytes."""
    empty = {
        name: np.zeros(shape, np.float32 if len(shape) == 1 or "tid2eid" in name else [])
        for name, shape in shapes(config).items()
    }
    architecture, keys, tensors = layout(config, empty)
    writer = gguf.GGUFWriter(None, architecture)
    add_metadata(writer, keys)
    arrays = {name: each[0] if isinstance(each, tuple) else each for name, each in tensors.items()}
    write_random(writer, path, config["vocab_size"], [_tensor(name, x.shape, config) for name, x in arrays.items()])


def run(setting: Setting) -> bool:
    results = []
    for file, config in MODELS.items():
        with random_file(setting, file, partial(write, config=config)):
            results.append(play(setting, on_one_file(file)))
    return all(results)
