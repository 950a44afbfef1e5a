"""MiniMax M2. Its experts have Mixtral's names. Its config speaks of MTP modules, which were not released."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families import mixtral
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import SIGMOID_GATING, head_dim_of
from colibrid.formats.families.common.gguf_names import ATTENTION, MOE, QK_NORMS, weights
from colibrid.formats.families.common.options import PLAIN_OPTIONS
from colibrid.formats.gguf_keys import Keys

_BIAS = "block_sparse_moe.e_score_correction_bias"
_TENSORS = ATTENTION | QK_NORMS | MOE | weights(ffn_gate_inp="block_sparse_moe.gate") | {"exp_probs_b.bias": _BIAS}


def _gguf_config(keys: Keys, _: Collection[str]) -> Config:
    keys.require("expert_gating_func", (SIGMOID_GATING,))
    keys.require("expert_group_count", (0, 1))
    return {"rotary_dim": keys.get("rope.dimension_count", int, head_dim_of(keys))}


FAMILY = Family(
    Architecture("minimax-m2", _gguf_config, _TENSORS),
    defaults={"num_experts_per_tok": 8},
    experts_key="num_local_experts",
    supported={
        **PLAIN_OPTIONS,
        "partial_rotary_factor": (0.25, 0.5, 0.75, 1),
        # The release's own code reads these, and transformers takes them for granted.
        "scoring_func": ("sigmoid",),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        **dict.fromkeys(("use_qk_norm", "use_routing_bias"), (True,)),
    },
    single=mixtral.FAMILY.single,
    matrix_names=mixtral.FAMILY.matrix_names,
    aliases={**mixtral.FAMILY.aliases, ".mlp.e_score_correction_bias": f".{_BIAS}"},
)
