"""Alibaba's dense Qwen3, and its embedding models."""

from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import dense_config
from colibrid.formats.families.common.gguf_names import ATTENTION, DENSE_MLP, QK_NORMS
from colibrid.formats.families.common.options import WINDOWED_OPTIONS

FAMILY = Family(
    Architecture("qwen3", dense_config, ATTENTION | QK_NORMS | DENSE_MLP),
    moe_layers=None,
    supported={**WINDOWED_OPTIONS, "use_sliding_window": (False,), "rope_type": ("default", "linear", "yarn")},
    may_embed=True,
)
