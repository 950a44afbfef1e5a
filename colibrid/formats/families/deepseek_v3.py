"""DeepSeek V3 and R1. The GLMs borrow its sigmoid router and its latent attention."""

from collections.abc import Collection

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import MAX_LAYERS, Config, count_in
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import SIGMOID_GATING
from colibrid.formats.families.common.gguf_names import MOE, MTP, QUERY_AND_OUTPUT, mlp, weights
from colibrid.formats.families.common.options import PLAIN_OPTIONS, Supported
from colibrid.formats.gguf_keys import Keys

SIGMOID_OPTIONS: Supported = {
    **PLAIN_OPTIONS,
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}
SIGMOID_TENSORS = {
    **MOE,
    **mlp("", "mlp"),
    **mlp("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **MTP,
}
LATENT_TENSORS = {
    **QUERY_AND_OUTPUT,
    **SIGMOID_TENSORS,
    **{f"attn_{each}.weight": f"self_attn.{each}_proj.weight" for each in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{each}_norm.weight": f"self_attn.{each}_layernorm.weight" for each in ("q_a", "kv_a")},
    **weights(attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa"),
}
# These are DeepSeek V3's. Other old models of its architecture, such as Kimi K2, have other counts and no groups.
_V3_EXPERTS, _V3_GROUPS, _V3_USED_GROUPS = 256, 8, 4


def after_dense_layers(config: Config, depth: int, origin: object) -> list[int]:
    return list(range(count_in(config, "first_k_dense_replace", MAX_LAYERS, origin, least=0), depth))


def by_mlp_layer_types(config: Config, depth: int, origin: object) -> list[int]:
    kinds = config.get("mlp_layer_types")
    if kinds is None:
        return after_dense_layers(config, depth, origin)
    if not isinstance(kinds, list) or len(kinds) != depth or any(x not in ("dense", "sparse") for x in kinds):
        raise ColibriError(f'{origin}: mlp_layer_types must say "dense" or "sparse" for each of {depth} layers')
    return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]


def sigmoid_config(keys: Keys, tensors: Collection[str]) -> Config:
    keys.require("expert_gating_func", (SIGMOID_GATING,))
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


def latent_config(keys: Keys, tensors: Collection[str]) -> Config:
    """Older files don't split `kv_b`, and give a head's sizes without "_mla"."""
    key, value = (
        keys.get(f"attention.{each}_length_mla", int, 0) or keys.get(f"attention.{each}_length", int)
        for each in ("key", "value")
    )
    return sigmoid_config(keys, tensors) | {
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank", int),
        "qk_rope_head_dim": keys.get("rope.dimension_count", int),
        "qk_nope_head_dim": key - keys.get("rope.dimension_count", int),
        "v_head_dim": value,
    }


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    """Older converters left out the groups of experts. Newer ones state them, also where there is just one."""
    config = latent_config(keys, tensors)
    if keys.get("expert_count", int) == _V3_EXPERTS and not keys.get("expert_group_count", int, 0):
        config |= {"n_group": _V3_GROUPS, "topk_group": _V3_USED_GROUPS}
    return config


FAMILY = Family(
    Architecture("deepseek2", _gguf_config, LATENT_TENSORS),
    defaults={"num_experts_per_tok": 8, "first_k_dense_replace": 3},
    moe_layers=after_dense_layers,
    experts_key="n_routed_experts",
    supported=SIGMOID_OPTIONS,
    has_mtp=True,
)
