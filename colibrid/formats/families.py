"""How each family's checkpoints name their tensors, and what their configs may say. The client has the maths."""

from collections.abc import Mapping
from typing import NamedTuple

Supported = Mapping[str, tuple[object, ...]]

# Options that change the maths, each with the values that we implement. Null is always taken for the default.
# tests/real/test_config_keys.py fails if transformers reads a key that is neither here nor accounted for there.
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
)
FP8_OPTIONS: Supported = {
    "weight_block_size": ([128, 128],),
    "activation_scheme": ("dynamic",),
    "scale_fmt": ("float", "ue8m0"),  # the second only says that every scale is a power of two
    "expert_dtype": ("fp8",),
}
_WINDOWED: Supported = {
    **COMMON_OPTIONS,
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "yarn"),
    "partial_rotary_factor": (1,),
}
_PLAIN = {**_WINDOWED, "sliding_window": ()}
_SIGMOID = {**_PLAIN, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}


class Family(NamedTuple):
    defaults: Mapping[str, object]  # for what the daemon reads of a config
    supported: Supported = _PLAIN  # among the text model's options, and among RoPE's
    supported_outside_rope: Mapping[str, tuple[object, ...]] = {}
    is_multimodal: bool = False  # whether the text model's options lie in `text_config`
    layer_types: tuple[str, ...] = ("full_attention", "attention")  # the second is an older name
    per_layer_keys: tuple[str, ...] = ()  # what `per_layer_config` may override
    has_rope_by_layer_type: bool = False
    expert_width_key: str = "moe_intermediate_size"
    router_suffix: str = ".gate.weight"
    # Experts are stacked in two tensors for each layer, or else have one for each of gate, up and down.
    gate_up: str = "model.layers.{layer}.mlp.experts.gate_up_proj"  # [expert, gate's rows then up's, column]
    down: str = "model.layers.{layer}.mlp.experts.down_proj"  # [expert, row, column]
    single: str | None = "model.layers.{layer}.mlp.experts.{index}.{matrix}.weight"
    matrix_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    aliases: Mapping[str, str] = {}  # parts of names that other versions of transformers write, and what we call them
    ignored: tuple[str, ...] = ()  # the beginnings of names that are no part of the text model
    has_mtp: bool = False  # whether a layer past the last may draft tokens


_GEMMA4 = Family(
    {"enable_moe_block": False, "hidden_size_per_layer_input": 256},
    {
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
    per_layer_keys=("head_dim", "num_key_value_heads"),
    has_rope_by_layer_type=True,
    router_suffix=".router.proj.weight",
    gate_up="model.layers.{layer}.experts.gate_up_proj",
    down="model.layers.{layer}.experts.down_proj",
    single=None,
    aliases={"model.language_model.": "model."},
    ignored=("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."),
)

FAMILIES = {
    "granitemoe": Family(
        {"num_experts_per_tok": 2},
        expert_width_key="intermediate_size",
        router_suffix=".router.layer.weight",
        gate_up="model.layers.{layer}.block_sparse_moe.input_linear.weight",
        down="model.layers.{layer}.block_sparse_moe.output_linear.weight",
        single=None,
        aliases={
            ".experts.gate_up_proj": ".input_linear.weight",
            ".experts.down_proj": ".output_linear.weight",
            ".router.weight": ".router.layer.weight",
        },
    ),
    "mixtral": Family(
        {"num_experts_per_tok": 2},
        _WINDOWED,
        expert_width_key="intermediate_size",
        single="model.layers.{layer}.block_sparse_moe.experts.{index}.{matrix}.weight",
        matrix_names=("w1", "w3", "w2"),
        aliases={".mlp.gate.weight": ".block_sparse_moe.gate.weight"},
    ),
    "olmoe": Family(
        {"num_experts_per_tok": 8},
        expert_width_key="intermediate_size",
    ),
    "qwen3_moe": Family({"num_experts_per_tok": 8}, {**_WINDOWED, "use_sliding_window": (False,)}),
    "deepseek_v3": Family({"num_experts_per_tok": 8, "first_k_dense_replace": 3}, _SIGMOID, has_mtp=True),
    "glm4_moe": Family(
        {"num_experts_per_tok": 8, "first_k_dense_replace": 1},
        {**_SIGMOID, "attention_bias": (False, True), "partial_rotary_factor": (0.25, 0.5, 0.75, 1)},
        has_mtp=True,
    ),
    "glm_moe_dsa": Family(
        {"num_experts_per_tok": 8, "first_k_dense_replace": 3},
        {**_SIGMOID, "rope_interleave": (True,), "indexer_rope_interleave": (True,)},
        layer_types=("indexed_attention", "deepseek_sparse_attention"),
        has_mtp=True,
    ),
    "gemma4": _GEMMA4._replace(is_multimodal=True),
    "gemma4_text": _GEMMA4,
}
