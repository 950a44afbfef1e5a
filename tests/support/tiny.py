"""Tiny checkpoints, Granites unless told otherwise, with seeded weights and one token for each byte."""

import json
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.shapes import HYBRID, ngram_ranges, shapes

CONTROLS = ["<|end|>", "<|role|>", "<|text|>"]
END, ROLE, TEXT = range(256, 259)
TEMPLATE = (
    "{% for message in messages %}<|role|>{{ message.role }}<|text|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"
)
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 1024,
    "rope_theta": 5000.0,
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
# No size is a multiple of a vector, a panel or a group.
ODD = {
    "hidden_size": 42,
    "intermediate_size": 23,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
}
# Float32 experts of 960 KiB: two to a slab, so the smallest cache is a quarter of one layer.
WIDE = {"intermediate_size": 1280}
QWEN3 = {"model_type": "qwen3_moe", "moe_intermediate_size": 40}
_SIGMOID = {
    "num_local_experts": None,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
_LATENT = {
    **_SIGMOID,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "rms_norm_eps": 1e-6,  # transformers' norms of the latents take this, whatever the config says
}
GLM = {
    **_LATENT,
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_topk": 40,
    "index_n_heads": 21,  # so many that no two scores are both exactly 0: transformers leaves ties to chance
    "index_head_dim": 20,
}
_GLM_ODD = {
    **GLM,
    "hidden_size": 42,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "moe_intermediate_size": 23,
    "q_lora_rank": 19,
    "kv_lora_rank": 37,
    "qk_nope_head_dim": 11,
    "qk_rope_head_dim": 6,
    "v_head_dim": 13,
}
_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
GEMMA = {
    "model_type": "gemma4_text",
    "num_local_experts": None,
    "num_experts": 6,
    "top_k_experts": 2,
    "enable_moe_block": True,
    "moe_intermediate_size": 24,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 37,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_theta": None,
}
LLAMA = {"model_type": "llama", "num_local_experts": None, "num_experts_per_tok": None}
# Of a head's 8 frequencies, this keeps 2, blends 1 and divides 5.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
# A value head is more than one strip, and no size is a multiple of a vector.
QWEN35 = {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 42,
    "head_dim": 24,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 37,
    "linear_conv_kernel_dim": 4,
    "num_local_experts": None,
    "num_experts": 5,
    "moe_intermediate_size": 23,
    "shared_expert_intermediate_size": 19,
    "rope_theta": None,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN35_DENSE = QWEN35 | {"model_type": "qwen3_5_text", "num_experts": None, "num_experts_per_tok": None}
QWEN3_NEXT = QWEN35 | {"model_type": "qwen3_next", "rope_parameters": None, "rope_theta": 5000.0}
# Its selection ends just past a split. It has so many index heads that no two scores are both exactly 0.
FLASH_NEXT = QWEN35 | {
    "model_type": "qwen4_exp_text",
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 13,
    "indexer_n_heads": 21,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 256,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 28,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 700,
    "split_ngram_parts": 12,  # Sorted as text, they would be out of order.
}
# The limit is so low that the clamp often acts.
GPT_OSS = {
    **ODD,
    "model_type": "gpt_oss",
    "head_dim": 18,
    "attention_bias": True,
    "sliding_window": 37,
    "swiglu_limit": 0.9,
    "rope_scaling": _YARN | {"truncate": False},
    "tie_word_embeddings": False,
}
# Its limit is so low that the clamp often acts, and its indexer has two panels of heads.
DEEPSEEK_V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 42,
    "intermediate_size": None,
    "moe_intermediate_size": 23,
    "num_local_experts": None,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "num_hidden_layers": 4,
    "num_hash_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "qk_rope_head_dim": 6,
    "q_lora_rank": 19,
    "o_groups": 3,
    "o_lora_rank": 13,
    "sliding_window": 37,
    "index_n_heads": 37,
    "index_head_dim": 10,
    "index_topk": 20,
    "hc_mult": 3,
    "swiglu_limit": 1.1,
    "compress_rope_theta": 20000.0,
    "rope_scaling": _YARN,
}
V4_RELEASED = DEEPSEEK_V4 | {"compress_ratios": [0, 4, 128, 4, 0], "num_nextn_predict_layers": 1}
GLM5_NEXT = {
    **_GLM_ODD,
    "model_type": "glm5_next_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "indexer_types": None,
    "linear_attn_config": {"num_heads": 3, "head_dim": 37, "short_conv_kernel_size": 4, "gate_lower_bound": -4.0},
    "qk_rope_head_dim": 0,
    "index_topk": 40,
    "index_kpool": 4,
    "hc_mult": 4,
    "swiglu_limit": 1.1,
    "rope_theta": None,
    "pad_token_id": END,
}
# Its limits are so low that clips, caps and the scaling of far positions all act. Its loop is two blocks.
INKLING = {
    "model_type": "inkling2_loop_text",
    "vocab_size": 264,
    "unpadded_vocab_size": 259,
    "hidden_size": 42,
    "intermediate_size": 23,
    "num_local_experts": None,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "route_scale": 0.7,
    "num_hidden_layers": 7,
    "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"],
    "n_layers_per_attn_res_block": 2,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 9, "is_varloop": False},
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 11,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 18,
    "sliding_window_size": 37,
    "rel_extent": 70,
    "d_rel": 5,
    "sconv_kernel_size": 4,
    "log_scaling_n_floor": 50,
    "log_scaling_alpha": 0.3,
    "qk_l2_clip_threshold": 1.8,
    "rel_l2_clip_threshold": 2.0,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 3.0,
    "rope_theta": None,
}
WITH_HEAD = {"mtp_num_hidden_layers": 1}
# The models whose logits are recorded from transformers.
REFERENCES = {
    "f32": {"dtype": np.float32},
    "bf16": {"dtype": ml_dtypes.bfloat16, "shards": 3},
    "odd-f16": {"dtype": np.float16, **ODD},
    "mixtral": {"model_type": "mixtral", "head_dim": 24, "shards": 2},
    "olmoe": {"model_type": "olmoe", "dtype": ml_dtypes.bfloat16, **ODD},
    "qwen3": {**QWEN3, "head_dim": 18, "norm_topk_prob": True},
    "qwen3-unnormalised": {**QWEN3, "num_local_experts": None, "num_experts": 20},
    "qwen3-yarn": {**QWEN3, "mlp_only_layers": [0], "rope_scaling": _YARN},
    "mixtral-window": {"model_type": "mixtral", "sliding_window": 70},
    "glm": GLM,
    "glm-odd": _GLM_ODD | {"index_topk": 270, "dtype": ml_dtypes.bfloat16, "shards": 2},
    "deepseek": {
        **_LATENT,
        "model_type": "deepseek_v3",
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16},
    },
    "deepseek-plain": {
        **_LATENT,
        "model_type": "deepseek_v3",
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
    },
    "glm4": {
        **_SIGMOID,
        "model_type": "glm4_moe",
        "head_dim": 24,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 1.5,
        "num_nextn_predict_layers": 1,
    },
    "glm4-lite": {**_LATENT, "model_type": "glm4_moe_lite", "num_nextn_predict_layers": 1, "v_head_dim": 29},
    "deepseek-v32": {
        **GLM,
        "model_type": "deepseek_v32",
        "indexer_types": None,
        "n_group": 4,
        "topk_group": 2,
        "kv_lora_rank": 37,
        "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "minimax": {**ODD, "model_type": "minimax_m2", "head_dim": 20, "rotary_dim": 10, "tie_word_embeddings": False},
    "gemma4": GEMMA,
    "llama": LLAMA | {"head_dim": 24, "shards": 2},
    "llama3": LLAMA | {"rope_scaling": _LLAMA3, "tie_word_embeddings": True, "dtype": ml_dtypes.bfloat16},
    "llama-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "rope_scaling": _YARN},
    "qwen3-dense": LLAMA | {"model_type": "qwen3", "head_dim": 24},
    "gpt-oss": GPT_OSS | {"intermediate_size": 41},
    "gpt-oss-square": GPT_OSS | {"intermediate_size": 42, "swiglu_limit": 7.0, "dtype": ml_dtypes.bfloat16},
    "qwen35": QWEN35 | WITH_HEAD | {"is_multimodal": True, "shards": 2, "dtype": ml_dtypes.bfloat16},
    "qwen35-text": QWEN35 | {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_conv_kernel_dim": 2},
    "qwen35-dense": QWEN35_DENSE | WITH_HEAD | {"is_multimodal": True, "tie_word_embeddings": True},
    "qwen35-dense-text": QWEN35_DENSE,
    "qwen3-next": QWEN3_NEXT | WITH_HEAD | {"norm_topk_prob": False, "mlp_only_layers": [1], "rope_scaling": _YARN},
    "flash-next": FLASH_NEXT | WITH_HEAD | {"is_multimodal": True, "shards": 3, "dtype": ml_dtypes.bfloat16},
    "flash-next-text": {
        **FLASH_NEXT,
        "output_gate_type": None,
        "indexer_budget": 38,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1, 2],
        "ple_embed_dim": 192,
        "ngram_size": 4,
        "eos_token_id": [37, 72],  # Both are among the tokens, and the first ends an n-gram.
    },
    "deepseek-v4": V4_RELEASED | {"shards": 2, "dtype": ml_dtypes.bfloat16},
    # Its groups straddle blocks, and a token attends to more than a split.
    "deepseek-v4-rates": {
        **DEEPSEEK_V4,
        "num_hidden_layers": 2,
        "num_hash_layers": 0,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5},
        "sliding_window": 230,
        "index_topk": 70,
        "hc_mult": 4,
        "rope_scaling": None,
    },
    "glm5-next": GLM5_NEXT | {"is_multimodal": True, "shards": 2, "dtype": ml_dtypes.bfloat16},
    # Its pools straddle blocks, its selection is shared and ends past a split, and its decays have no bound.
    "glm5-next-shared": {
        **GLM5_NEXT,
        "is_multimodal": True,
        "num_nextn_predict_layers": 0,
        "layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"],
        "indexer_types": ["full", "full", "shared", "full"],
        "linear_attn_config": GLM5_NEXT["linear_attn_config"]
        | {"head_dim": 32, "gate_lower_bound": None, "safe_gate": False},
        "index_kpool": 5,
        "index_topk": 255,
    },
    "inkling": INKLING | {"is_multimodal": True, "shards": 2, "dtype": ml_dtypes.bfloat16},
    # Its first layer has no window, and its loop is one block at its end.
    "inkling-text": {
        **INKLING,
        "num_hidden_layers": 2,
        "layer_types": ["hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_config": INKLING["loop_config"] | {"core_start": 1, "core_end": 2, "num_passes": 2},
        "sliding_window_size": 270,
        "sconv_kernel_size": 2,
    },
}
# Past one span of the attention's softmax.
TOKENS = np.random.RandomState(1).randint(0, 259, 300).tolist()
RECORDED_POSITIONS = [*range(4), *range(30, 300, 32), 255, 256, 299]
RECORDED_LOGITS = Path(__file__).parents[1] / "data/reference_logits.npz"


def tensors(config, seed=0, dtype=np.float32):
    random = np.random.RandomState(seed)  # NumPy promises never to change this stream
    made = {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape)
        if name.endswith("l2_clip.scale") or len(shape) == 1:
            values = 1 + values / 4
        elif name.endswith(("static_w", "logits_proj.proj")) or "queries" in name:
            values = values / 3
        elif name.endswith(("wq_du.weight", "experts.w2_weight")):
            values = values / 16  # With more, Inkling's 15 layers in a row would magnify a rounding error past 1e-4.
        elif not name.endswith(("_ape", ".ape")):
            values = values / shape[-1] ** 0.5
        if name.endswith("self_attn.dt_bias"):
            values = 8 * values - 12  # so that some channels remember hundreds of tokens, and some only a few
        elif name.endswith("linear_attn.A_log"):
            values = 6 * values - 9  # so that some heads remember hundreds of tokens, and some only a few
        elif config["model_type"] in HYBRID and "norm" in name and "linear_attn" not in name:
            values -= 1  # these are stored less 1
        made[name] = values.astype(np.float32).astype(dtype)
        if name.endswith("layer_multipliers"):  # too long for any float
            made[name] = random.randint(1 << 54, size=shape, dtype=np.int64) | 1
        elif name.endswith("tid2eid"):
            made[name] = random.rand(shape[0], config["n_routed_experts"]).argsort()[:, : shape[1]].copy()
        elif "ngram_heads" in name:
            made[name] = np.array(ngram_ranges(config, int(name.split(".")[2]))[name.endswith("sizes")], np.int64)
    return made


def tokenizer_json(more_controls=()):
    """Byte b is token b. The alphabet is the byte-level one: printable bytes stand for themselves."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(spare)): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROLS, *more_controls])
    return tokenizer.to_str()


def documents(**changes):
    return {
        "config.json": json.dumps(
            {key: value for key, value in (CONFIG | changes).items() if value is not None or key == "q_lora_rank"},
            indent=1,
        ),
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": json.dumps({"eos_token": CONTROLS[0], "chat_template": TEMPLATE}),
    }


def _as_multimodal(folder, weights):
    """Nest the config and rename the weights as a release does, and add one tensor of a tower."""
    text = json.loads((folder / "config.json").read_text())
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    if text["model_type"] == "inkling2_loop_text":
        tower = {"num_hidden_layers": 1, "hidden_size": 16, "projection_hidden_dim": 8, "num_attention_heads": 1}
        tower["text_hidden_size"] = text["hidden_size"]
    whole = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(whole | {"tie_word_embeddings": text["tie_word_embeddings"]}))
    renamed = {re.sub(r"^model\.(?!llm\.)", "model.language_model.", name): values for name, values in weights.items()}
    return renamed | {"model.visual.merger.norm.bias": np.ones(8, np.float32)}


def write_model(folder, seed=0, dtype=np.float32, shards=1, edit=None, in_order=False, is_multimodal=False, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in documents(**changes).items():
        (folder / name).write_text(text)
    weights = tensors(CONFIG | changes, seed, dtype)
    if edit:
        edit(weights)
    if is_multimodal:
        weights = _as_multimodal(folder, weights)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    numbers = [n * shards // len(weights) if in_order else n % shards for n in range(len(weights))]
    places = {name: files[n] if shards > 1 else "model.safetensors" for n, name in zip(numbers, weights, strict=True)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_parrot(folder, script, first=TEXT, edit=None, **changes):
    """A model that answers any chat with the distinct tokens of `script`: each token's logits point at the next."""

    def teach(weights):
        for name, values in weights.items():
            values[...] = name.endswith("norm.weight")
        for step, (token, following) in enumerate(zip([first, *script], script, strict=False)):
            weights["model.embed_tokens.weight"][token, step] = 1
            weights["lm_head.weight"][following, step] = 20
        if edit:
            edit(weights)

    return write_model(folder, edit=teach, **changes)


def flip_byte(path, offset):
    """As a drive that decays would: the file's time stays."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
