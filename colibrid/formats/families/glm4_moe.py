"""Z.ai's GLM-4.5 to 4.7."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import head_dim_of
from colibrid.formats.families.common.gguf_names import ATTENTION, QK_NORMS, QKV_BIASES, weights
from colibrid.formats.families.deepseek_v3 import SIGMOID_OPTIONS, SIGMOID_TENSORS, after_dense_layers, sigmoid_config
from colibrid.formats.gguf_keys import Keys

_TENSORS = ATTENTION | QK_NORMS | QKV_BIASES | SIGMOID_TENSORS | weights(post_attention_norm="post_attention_layernorm")


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    return sigmoid_config(keys, tensors) | {
        "partial_rotary_factor": keys.get("rope.dimension_count", int, head_dim_of(keys)) / head_dim_of(keys),
        "attention_bias": any(name.endswith("attn_q.bias") for name in tensors),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in tensors),
    }


FAMILY = Family(
    Architecture("glm4moe", _gguf_config, _TENSORS),
    defaults={"num_experts_per_tok": 8, "first_k_dense_replace": 1},
    moe_layers=after_dense_layers,
    experts_key="n_routed_experts",
    supported={**SIGMOID_OPTIONS, "attention_bias": (False, True), "partial_rotary_factor": (0.25, 0.5, 0.75, 1)},
    has_mtp=True,
)
