"""Made-up weights in GLM-5.2's real dimensions and tensor names, as colibri's container or an FP8 checkpoint."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from colibrid.formats.safetensors import ITEM_BYTES, Entry, encode_header

CONFIG: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "vocab_size": 154880,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "rope_parameters": {"rope_theta": 8e6, "rope_type": "default"},
}
_SHARD_TENSORS = 416  # about 141 shards for the whole model, cut without regard to experts
_NOISE_BYTES = 1 << 26

Shape = tuple[int, ...]
Stored = dict[str, tuple[str, Shape]]  # a type and a shape, by name


def _mlp(prefix: str, hidden: int) -> dict[str, Shape]:
    return {
        f"{prefix}.gate_proj": (hidden, 6144),
        f"{prefix}.up_proj": (hidden, 6144),
        f"{prefix}.down_proj": (6144, hidden),
    }


def shapes(config: dict[str, Any]) -> dict[str, Shape]:
    """With no indexer, as in the published containers."""
    vocabulary, depth = config["vocab_size"], config["num_hidden_layers"]
    named: dict[str, Shape] = {
        "model.embed_tokens": (vocabulary, 6144),
        "model.norm": (6144,),
        "lm_head": (vocabulary, 6144),
    }
    attention = {"q_a_proj": (2048, 6144), "q_a_layernorm": (2048,), "q_b_proj": (16384, 2048), "o_proj": (6144, 16384)}
    attention |= {"kv_a_proj_with_mqa": (576, 6144), "kv_a_layernorm": (512,), "kv_b_proj": (28672, 512)}
    for layer in range(depth + config["num_nextn_predict_layers"]):
        within: dict[str, Shape] = {"input_layernorm": (6144,), "post_attention_layernorm": (6144,)}
        within |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        if layer < config["first_k_dense_replace"]:
            within |= _mlp("mlp", 12288)
        else:
            within |= {"mlp.gate": (256, 6144), "mlp.gate.e_score_correction_bias": (256,)}
            for name in ("shared_experts", *(f"experts.{index}" for index in range(256))):
                within |= _mlp(f"mlp.{name}", 2048)
        if layer == depth:
            within |= {"eh_proj": (6144, 12288), "enorm": (6144,), "hnorm": (6144,), "shared_head.norm": (6144,)}
        named |= {f"model.layers.{layer}.{name}": shape for name, shape in within.items()}
    return {name + ".weight" * (not name.endswith("bias")): shape for name, shape in named.items()}


def as_container(name: str, shape: Shape) -> Stored:
    """g64, with int8 for the embeddings, the head and the MTP layer."""
    rows, columns = shape
    if ".layers." not in name or ".layers.78." in name:
        return {name: ("U8", (rows * columns,)), f"{name}.qs": ("F32", (rows,))}
    return {name: ("U8", (rows * columns // 2,)), f"{name}.qs": ("F32", (rows * columns // 64,))}


def as_fp8(name: str, shape: Shape) -> Stored:
    return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", tuple(-(-size // 128) for size in shape))}


def _noise() -> dict[str, bytes]:
    """One stretch of each kind is enough: no cache holds it, and nothing compresses it on its way."""
    random = np.random.default_rng(0)
    floats = _NOISE_BYTES // 4
    codes = random.integers(256, size=_NOISE_BYTES, dtype=np.uint8)
    return {
        "U8": (np.maximum(codes & 0x0F, 1) | np.maximum(codes & 0xF0, 0x10)).tobytes(),  # with a mean of 0
        "F8_E4M3": (codes & 0xBF).tobytes(),
        "scales": random.uniform(1e-3, 2e-3, floats).astype(np.float32).tobytes(),
        "norm": np.ones(1 << 14, np.float32).tobytes(),
        "router": (random.standard_normal(floats) / 6144**0.5).astype(np.float32).tobytes(),
    }


def _kind(name: str, dtype: str) -> str:
    return dtype if dtype != "F32" else "norm" if "norm" in name else "router" if ".gate." in name else "scales"


def write(
    folder: Path,
    config: dict[str, Any],
    store: Callable[[str, Shape], Stored],
    tokenizer: Path,
    is_filled: Callable[[str], bool] = lambda _: True,
) -> None:
    """What isn't filled is a hole. Shards are laid out as safetensors' own writer would: F32 first, then by name."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    listed = list(shapes(config).items())
    noise = _noise()
    random = np.random.default_rng(1)
    for number, first in enumerate(range(0, len(listed), _SHARD_TENSORS)):
        stored: Stored = {}
        for name, shape in listed[first : first + _SHARD_TENSORS]:
            stored |= store(name, shape) if len(shape) == 2 and ".gate." not in name else {name: ("F32", shape)}
        entries = {}
        end = 0
        for name, (dtype, shape) in sorted(stored.items(), key=lambda each: (each[1][0] != "F32", each[0])):
            start = end
            end += math.prod(shape) * ITEM_BYTES[dtype]
            entries[name] = Entry(dtype, shape, (start, end))
        with (folder / f"out-{number:05}.safetensors").open("wb") as file:
            header_bytes = file.write(encode_header(entries, {}, 8))
            file.truncate(header_bytes + end)
            for name, entry in entries.items():
                start, stop = entry.data_offsets
                source = memoryview(noise[_kind(name, entry.dtype)])
                file.seek(header_bytes + start)
                while start < stop and is_filled(name) and not name.endswith("bias"):
                    start += file.write(source[4 * random.integers(len(source) // 8) :][: stop - start])
