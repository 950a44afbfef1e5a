"""Translates a GGUF's metadata into the equivalent config.json."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from colibrid.common.errors import ColibriError
from colibrid.formats.expert_layout import Config
from colibrid.formats.gguf.header import Metadata
from colibrid.formats.gguf.keys import Keys
from colibrid.formats.gguf.names import ARCHITECTURES

# Keys that differ only in name: GGUF's, and config.json's.
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Keys that change the maths, each with the values that we implement.
_SUPPORTED = {
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp", "attention.rope_pattern"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "attention.clamp_kqv", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "embedding_length_per_layer_input", "rope.scale_linear"), (0,)),
    **dict.fromkeys(("attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
    "rope.scaling.type": ("none", "yarn"),
}
_SOFTMAX, _SIGMOID = 1, 2
# These are DeepSeek V3's. Other old models of its architecture, such as Kimi K2, have other counts and no groups.
_V3_EXPERTS, _V3_GROUPS, _V3_USED_GROUPS = 256, 8, 4


def _rope(keys: Keys) -> Config:
    rope: Config = {"rope_theta": keys.get("rope.freq_base", float, 1e4)}
    if keys.get("rope.scaling.type", str, "linear") == "linear":
        keys.require("rope.scaling.factor", (0, 1))
    elif keys.get("rope.scaling.type", str) == "yarn":
        rope |= keys.renamed(_YARN, "rope.scaling.") | {"rope_type": "yarn"}
        if strength := 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0):
            rope |= {"mscale": strength, "mscale_all_dim": strength}
    return rope


def _head_dim(keys: Keys) -> int:
    default = keys.get("embedding_length", int) // max(1, keys.get("attention.head_count", int))
    return max(1, keys.get("attention.key_length", int, default))


def _softmax(keys: Keys, _: Collection[str]) -> Config:
    keys.require("expert_gating_func", (_SOFTMAX,))
    keys.require("expert_group_count", (0, 1))
    keys.require("rope.dimension_count", (_head_dim(keys),))
    return {}


def _llama(keys: Keys, tensors: Collection[str]) -> Config:
    return _softmax(keys, tensors) | {"has_interleaved_rows": True}


def _granite(keys: Keys, tensors: Collection[str]) -> Config:
    multipliers = {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
    scale = keys.get("attention.scale", float, _head_dim(keys) ** -0.5)
    return (
        _llama(keys, tensors)
        | keys.renamed(multipliers | {"logit_scale": "logits_scaling"})
        | {"attention_multiplier": scale}
    )


def _sigmoid(keys: Keys, tensors: Collection[str]) -> Config:
    keys.require("expert_gating_func", (_SIGMOID,))
    if not any(name.endswith("exp_probs_b.bias") for name in tensors):
        raise ColibriError(f"{keys.path} has no router bias. DeepSeek V2, with its softmax router, is not supported")
    groups = keys.get("expert_group_count", int, 0) or 1
    if groups > 1 and not keys.get("expert_group_used_count", int, 0):
        raise ColibriError(f"{keys.path} has {groups} groups of experts, and no expert_group_used_count")
    return {
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_shared_experts": keys.get("expert_shared_count", int, 0),
        "n_group": groups,
        "topk_group": keys.get("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
    }


def _glm4(keys: Keys, tensors: Collection[str]) -> Config:
    return _sigmoid(keys, tensors) | {
        "partial_rotary_factor": keys.get("rope.dimension_count", int, _head_dim(keys)) / _head_dim(keys),
        "attention_bias": any(name.endswith("attn_q.bias") for name in tensors),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in tensors),
    }


def _latent(keys: Keys, tensors: Collection[str]) -> Config:
    """Older files don't split `kv_b`, and give a head's sizes without "_mla"."""
    key, value = (
        keys.get(f"attention.{each}_length_mla", int, 0) or keys.get(f"attention.{each}_length", int)
        for each in ("key", "value")
    )
    return _sigmoid(keys, tensors) | {
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank", int),
        "qk_rope_head_dim": keys.get("rope.dimension_count", int),
        "qk_nope_head_dim": key - keys.get("rope.dimension_count", int),
        "v_head_dim": value,
    }


def _deepseek(keys: Keys, tensors: Collection[str]) -> Config:
    """Older converters left out the groups of experts. Newer ones state them, also where there is just one."""
    config = _latent(keys, tensors)
    if keys.get("expert_count", int) == _V3_EXPERTS and not keys.get("expert_group_count", int, 0):
        config |= {"n_group": _V3_GROUPS, "topk_group": _V3_USED_GROUPS}
    return config


def _glm_dsa(keys: Keys, tensors: Collection[str]) -> Config:
    sizes = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    config = _latent(keys, tensors) | keys.renamed(sizes, "attention.indexer.")
    if are_full := keys.get("attention.indexer.types", list[bool], []):
        return config | {"indexer_types": ["full" if is_full else "shared" for is_full in are_full]}
    is_glm_5_2 = keys.get("context_length", int) >= 1 << 20  # its first files don't say which layers share
    return config | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if is_glm_5_2 else {})


def _gemma(keys: Keys, tensors: Collection[str]) -> Config:
    sliding_layers = keys.get("attention.sliding_window_pattern", list[bool])
    head_dim = keys.get("attention.key_length_swa", int)
    keys.require("rope.dimension_count_swa", (head_dim,))
    kv_heads: Any = keys.renamed({"attention.head_count_kv": "heads"}).get("heads")
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads] * len(sliding_layers)
    layers = {
        str(number): {"head_dim": head_dim if is_sliding else _head_dim(keys), "num_key_value_heads": heads}
        for number, (is_sliding, heads) in enumerate(zip(sliding_layers, kv_heads, strict=False))
    }
    return {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "top_k_experts": keys.get("expert_used_count", int),
        "num_key_value_heads": None,
        "per_layer_config": layers,
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in sliding_layers],
        "sliding_window": keys.get("attention.sliding_window", int),
        "attention_k_eq_v": any(f"blk.{number}.attn_v.weight" not in tensors for number in range(len(sliding_layers))),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
        "rope_parameters": {
            "full_attention": _rope(keys),
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
        },
    }


_FAMILY_CONFIGS: dict[str, Callable[[Keys, Collection[str]], Config]] = {
    "granitemoe": _granite,
    "llama": _llama,
    "olmoe": _softmax,
    "qwen3moe": lambda keys, tensors: _softmax(keys, tensors) | {"norm_topk_prob": True},
    "deepseek2": _deepseek,
    "glm4moe": _glm4,
    "glm-dsa": _glm_dsa,
    "gemma4": _gemma,
}


def architecture_of(metadata: Metadata, path: Path) -> str:
    name = Keys(metadata, "general.", path).get("architecture", str)
    if name not in ARCHITECTURES:
        raise ColibriError(
            f"{path}: the architecture {name!r:.100} is not supported. Supported: {', '.join(ARCHITECTURES)}"
        )
    if not Keys(metadata, f"{name}.", path).get("expert_count", int, 0):
        raise ColibriError(f"{path} is a {name} model with no experts. Only Mixture-of-Experts models are supported")
    return name


def config_of(metadata: Metadata, shapes: dict[str, tuple[int, ...]], path: Path) -> Config:
    name = architecture_of(metadata, path)
    keys = Keys(metadata, f"{name}.", path)
    for key, supported in _SUPPORTED.items():
        keys.require(key, supported)
    if name != "gemma4":
        keys.require("attention.sliding_window", (0,))
    if "token_embd.weight" not in shapes:
        raise ColibriError(f"{path} has no token_embd.weight, so it is not a whole model")
    config = {
        "model_type": ARCHITECTURES[name].family,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "num_hidden_layers": keys.get("block_count", int) - keys.get("nextn_predict_layers", int, 0),
        "rope_parameters": _rope(keys),
    }
    return config | keys.renamed(_RENAMED) | _FAMILY_CONFIGS[name](keys, shapes)
