"""Options in config.json that change the maths, each with the values that we implement. Null stands for the default.

tests/real/test_config_keys.py fails if transformers reads a key that is neither in a family's tables nor listed there.
"""

from collections.abc import Mapping

Supported = Mapping[str, tuple[object, ...]]

COMMON_OPTIONS: Supported = {
    **dict.fromkeys(("swiglu_limit", "dual_chunk_attention_config", "attn_logit_softcapping", "clip_qkv"), ()),
    **dict.fromkeys(("attention_chunk_size", "kv_sharing_modes", "transformers_weights"), ()),
    **dict.fromkeys(
        ("text_config", "decoder", "generator", "text_encoder"), ()
    ),  # transformers takes these for the model's config
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
}
ROPE_KEYS = (
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor"),
)
WINDOWED_OPTIONS: Supported = {
    **COMMON_OPTIONS,
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "yarn"),
    "partial_rotary_factor": (1,),
}
PLAIN_OPTIONS: Supported = {**WINDOWED_OPTIONS, "sliding_window": ()}


def without(supported: Supported, *keys: str) -> Supported:
    """For a family that implements every value of these."""
    return {key: values for key, values in supported.items() if key not in keys}
