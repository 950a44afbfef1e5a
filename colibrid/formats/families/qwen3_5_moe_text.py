"""The text model of Alibaba's Qwen3.5 and 3.6 MoE."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.families.common.qwen_hybrid import DROPPED_AXES, HYBRID, MOE_TENSORS, hybrid_gguf_config
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, _: Collection[str]) -> Config:
    return hybrid_gguf_config(keys) | {"has_tiled_value_heads": True}


ARCHITECTURE = Architecture(
    "qwen35moe",
    _gguf_config,
    MOE_TENSORS,
    dropped_axes=DROPPED_AXES,
    has_gated_attention=True,
    reordered_columns=("linear_attn.out_proj.weight",),
)
FAMILY = HYBRID._replace(
    gguf=ARCHITECTURE,
    tower="qwen3_5",
    more_rope_keys=("mrope_section", "mrope_interleaved"),  # they say which position each pair takes in an image
    aliases={"model.language_model.": "model.", "model.mtp.": "mtp."},
    ignored=(*HYBRID.ignored, "model.visual."),
)
