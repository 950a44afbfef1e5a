"""Parts of config.json that several families make from a GGUF's keys in the same way.

A model's identity hashes the result, so neither a value nor the order of the keys may change.
"""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.gguf_keys import Keys

_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
SOFTMAX_GATING, SIGMOID_GATING = 1, 2


def rope_of(keys: Keys, may_be_linear: bool = False) -> Config:
    rope: Config = {"rope_theta": keys.get("rope.freq_base", float, 1e4)}
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind == "linear" and not may_be_linear:
        keys.require("rope.scaling.factor", (0, 1))
    elif kind == "linear" and (factor := keys.get("rope.scaling.factor", float, 0)):
        rope |= {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        rope |= keys.renamed(_YARN, "rope.scaling.") | {"rope_type": "yarn"}
        if strength := 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0):
            rope |= {"mscale": strength, "mscale_all_dim": strength}
    return rope


def head_dim_of(keys: Keys) -> int:
    default = keys.get("embedding_length", int) // max(1, keys.get("attention.head_count", int))
    return max(1, keys.get("attention.key_length", int, default))


def softmax_config(keys: Keys, _: Collection[str]) -> Config:
    """For an MoE with a softmax router, whose RoPE rotates whole heads."""
    keys.require("expert_gating_func", (SOFTMAX_GATING,))
    keys.require("expert_group_count", (0, 1))
    keys.require("rope.dimension_count", (head_dim_of(keys),))
    return {}


def dense_config(keys: Keys, _: Collection[str]) -> Config:
    """The heads are spelled out, since GGUF's defaults are not every family's. Some files state 0 experts."""
    keys.require("rope.dimension_count", (head_dim_of(keys),))
    kv_heads = keys.get("attention.head_count_kv", int, keys.get("attention.head_count", int))
    return {"head_dim": head_dim_of(keys), "num_key_value_heads": kv_heads, "num_experts": None}
