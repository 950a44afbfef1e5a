"""IBM's Granite 3 MoE."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import head_dim_of, softmax_config
from colibrid.formats.families.common.gguf_names import ATTENTION, MOE, weights
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    multipliers = {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
    scale = keys.get("attention.scale", float, head_dim_of(keys) ** -0.5)
    return (
        softmax_config(keys, tensors)
        | {"has_interleaved_rows": True}
        | keys.renamed(multipliers | {"logit_scale": "logits_scaling"})
        | {"attention_multiplier": scale}
    )


FAMILY = Family(
    Architecture("granitemoe", _gguf_config, ATTENTION | MOE | weights(ffn_gate_inp="block_sparse_moe.router.layer")),
    defaults={"num_experts_per_tok": 2},
    router_suffix=".router.layer.weight",
    gate_up="model.layers.{layer}.block_sparse_moe.input_linear.weight",
    down="model.layers.{layer}.block_sparse_moe.output_linear.weight",
    single=None,
    aliases={
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
        ".router.weight": ".router.layer.weight",
    },
)
