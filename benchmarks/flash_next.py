"""Qwen3.8-Flash-Next's FP8 release at its full size, as sparse files. Its indexer's sizes are guesses."""

from pathlib import Path

import numpy as np

from benchmarks import sparse_files
from benchmarks.glm import Stored, as_fp8
from tests.support.shapes import ngram_ranges, shapes

CONFIG = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "max_position_embeddings": 1 << 18,
    "tie_word_embeddings": False,
    "eos_token_id": 248044,
    "num_hidden_layers": 48,
    "mtp_num_hidden_layers": 1,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "intermediate_size": 640,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "split_ngram_parts": 128,
}
_NGRAMS = "model.layers.1.ple.ple_embedding"


def _as_released() -> Stored:
    """Experts lie apart, in FP8, and so does the table. All else is BF16."""
    stored: Stored = {f"{_NGRAMS}.ngram_embedding.weight_scale": ("BF16", ())}
    for name, shape in shapes(CONFIG).items():
        if name.endswith(("gate_up_proj", "down_proj")):
            matrices = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
            for each in (
                f"{name.rpartition('.')[0]}.{index}.{x}.weight" for index in range(shape[0]) for x in matrices
            ):
                stored |= as_fp8(each, (shape[1] // len(matrices), shape[2]))
        elif ".experts." in name:
            stored |= as_fp8(name, shape)
        else:
            stored[name] = ("F8_E4M3" if ".shard_" in name else "I64" if _NGRAMS in name else "BF16", shape)
    return stored


def _contents(name: str, shape: tuple[int, ...], random: np.random.Generator) -> bytes:
    """The hash decides which rows of the table are read."""
    if name.endswith("layer_multipliers"):
        return (random.integers(1 << 44, size=shape) | 1).tobytes()
    if "ngram_heads" in name:
        return np.array(ngram_ranges(CONFIG, 1)[name.endswith("sizes")]).tobytes()
    return sparse_files.contents(name, shape, random)


def write(folder: Path, tokenizer: Path) -> None:
    sparse_files.write(folder, CONFIG, _as_released(), tokenizer, _contents)
