"""Alibaba's Qwen3-Next."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families import qwen3_moe
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.families.common.qwen_hybrid import DROPPED_AXES, HYBRID, MOE_TENSORS, hybrid_gguf_config
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, _: Collection[str]) -> Config:
    return hybrid_gguf_config(keys)


FAMILY = HYBRID._replace(
    gguf=Architecture("qwen3next", _gguf_config, MOE_TENSORS, dropped_axes=DROPPED_AXES, has_gated_attention=True),
    defaults={**HYBRID.defaults, "num_experts_per_tok": 10},
    moe_layers=qwen3_moe.FAMILY.moe_layers,
)
