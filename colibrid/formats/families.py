"""How each family's checkpoints name their tensors, and what their configs may say. The client has the maths."""

from collections.abc import Mapping
from typing import NamedTuple

# Options that change the maths, each with the values that we implement. Null is always taken for the default.
_NEVER = dict.fromkeys(("swiglu_limit", "dual_chunk_attention_config", "attn_logit_softcapping", "clip_qkv"), ())
_PLAIN: Mapping[str, tuple[object, ...]] = {
    **_NEVER,
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "yarn"),
    "partial_rotary_factor": (1,),
}
_SIGMOID = {**_PLAIN, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}


class Family(NamedTuple):
    defaults: Mapping[str, object]  # for what the daemon reads of a config
    supported: Mapping[str, tuple[object, ...]] = _PLAIN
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
        **_NEVER,
        "enable_moe_block": (True,),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attention_bias": (False,),
        "rope_type": ("default", "proportional"),
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "use_bidirectional_attention": ("vision",),
    },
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
        expert_width_key="intermediate_size",
        single="model.layers.{layer}.block_sparse_moe.experts.{index}.{matrix}.weight",
        matrix_names=("w1", "w3", "w2"),
        aliases={".mlp.gate.weight": ".block_sparse_moe.gate.weight"},
    ),
    "olmoe": Family(
        {"num_experts_per_tok": 8},
        {**_PLAIN, "sliding_window": ()},
        expert_width_key="intermediate_size",
    ),
    "qwen3_moe": Family({"num_experts_per_tok": 8}, {**_PLAIN, "use_sliding_window": (False,)}),
    "deepseek_v3": Family({"num_experts_per_tok": 8, "first_k_dense_replace": 3}, _SIGMOID, has_mtp=True),
    "glm4_moe": Family(
        {"num_experts_per_tok": 8, "first_k_dense_replace": 1},
        {**_SIGMOID, "attention_bias": (False, True), "partial_rotary_factor": (0.25, 0.5, 0.75, 1)},
        has_mtp=True,
    ),
    "glm_moe_dsa": Family(
        {"num_experts_per_tok": 8, "first_k_dense_replace": 3},
        {**_SIGMOID, "rope_interleave": (True,), "indexer_rope_interleave": (True,)},
        has_mtp=True,
    ),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
}
