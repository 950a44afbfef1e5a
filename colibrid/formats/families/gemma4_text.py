"""The text model of Google's Gemma 4 MoE."""

from collections.abc import Collection
from typing import Any

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import head_dim_of, rope_of
from colibrid.formats.families.common.gguf_names import ATTENTION, EXPERTS, OUTER, QK_NORMS, ROPE_DIVISORS, mlp, weights
from colibrid.formats.families.common.options import COMMON_OPTIONS
from colibrid.formats.gguf_keys import Keys

_TENSORS = {
    **ATTENTION,
    **EXPERTS,
    **QK_NORMS,
    **mlp("", "mlp"),
    **weights(post_attention_norm="post_attention_layernorm", ffn_gate_inp="router.proj"),
    **weights(ffn_norm="pre_feedforward_layernorm", pre_ffw_norm_2="pre_feedforward_layernorm_2"),
    **{f"post_ffw_norm{end}.weight": f"post_feedforward_layernorm{end}.weight" for end in ("", "_1", "_2")},
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    sliding_layers = keys.get("attention.sliding_window_pattern", list[bool])
    head_dim = keys.get("attention.key_length_swa", int)
    keys.require("embedding_length_per_layer_input", (0,))
    keys.require("rope.dimension_count_swa", (head_dim,))
    kv_heads: Any = keys.raw("attention.head_count_kv")
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads] * len(sliding_layers)
    layers = {
        str(number): {"head_dim": head_dim if is_sliding else head_dim_of(keys), "num_key_value_heads": heads}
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
            "full_attention": rope_of(keys),
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
        },
    }


FAMILY = Family(
    Architecture("gemma4", _gguf_config, _TENSORS, OUTER | ROPE_DIVISORS, has_sliding_window=True),
    defaults={"enable_moe_block": False, "hidden_size_per_layer_input": 256, "sliding_window": 512},
    top_k_key="top_k_experts",
    tower="gemma4",
    supported={
        **COMMON_OPTIONS,
        "enable_moe_block": (True,),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attention_bias": (False,),
        "rope_type": ("default", "proportional"),
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "use_bidirectional_attention": ("vision",),
        "use_double_wide_mlp": (False,),
    },
    supported_outside_rope={"rope_scaling": (), "partial_rotary_factor": (1,)},
    layer_types=("sliding_attention", "full_attention"),
    full_attention_interval=6,
    per_layer_keys=("head_dim", "num_key_value_heads"),
    has_rope_by_layer_type=True,
    router_suffix=".router.proj.weight",
    gate_up="model.layers.{layer}.experts.gate_up_proj",
    down="model.layers.{layer}.experts.down_proj",
    single="model.layers.{layer}.experts.{index}.{matrix}.weight",
    aliases={"model.language_model.": "model."},
    ignored=("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."),
)
