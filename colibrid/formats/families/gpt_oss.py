"""OpenAI's gpt-oss."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import rope_of, softmax_config
from colibrid.formats.families.common.gguf_names import ATTENTION, EXPERTS, QKV_BIASES, weights
from colibrid.formats.families.common.options import WINDOWED_OPTIONS, without
from colibrid.formats.gguf_keys import Keys

_TENSORS = {
    **ATTENTION,
    **QKV_BIASES,
    **EXPERTS,
    **weights(post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.router"),
    **{f"ffn_{each}_exps.bias": f"mlp.experts.{each}_proj_bias" for each in ("gate", "up", "down")},
    "attn_output.bias": "self_attn.o_proj.bias",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp.bias": "mlp.router.bias",
}


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    """Only new files say that YaRN's ramp is not truncated."""
    keys.require("attention.sliding_window_pattern", (2,))
    rope = rope_of(keys)
    keys.require("rope.freq_base_swa", (rope["rope_theta"],))
    return softmax_config(keys, tensors) | {
        "intermediate_size": keys.get("expert_feed_forward_length", int),
        "sliding_window": keys.get("attention.sliding_window", int),
        "rope_parameters": {"truncate": False, **rope},
    }


FAMILY = Family(
    Architecture("gpt-oss", _gguf_config, _TENSORS, has_sliding_window=True),
    defaults={"num_experts_per_tok": 4, "sliding_window": 128},
    experts_key="num_local_experts",
    supported={
        **without(WINDOWED_OPTIONS, "swiglu_limit"),
        "attention_bias": (False, True),
    },
    layer_types=("sliding_attention", "full_attention"),
    full_attention_interval=2,
    router_suffix=".router.weight",
    single=None,
    has_interleaved_experts=True,
    has_transposed_experts=True,
    has_linear_up=False,
)
