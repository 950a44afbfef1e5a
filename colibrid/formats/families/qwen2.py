"""Alibaba's Qwen2 and Qwen2.5."""

from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import dense_config
from colibrid.formats.families.common.gguf_names import ATTENTION, DENSE_MLP, QKV_BIASES
from colibrid.formats.families.common.options import WINDOWED_OPTIONS

FAMILY = Family(
    Architecture("qwen2", dense_config, ATTENTION | QKV_BIASES | DENSE_MLP),
    moe_layers=None,
    supported={
        **WINDOWED_OPTIONS,
        "use_sliding_window": (False,),
        "attention_bias": (False, True),  # It has biases, whatever this says.
        "rope_type": ("default", "linear", "yarn"),
    },
)
