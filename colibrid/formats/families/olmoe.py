"""Ai2's OLMoE."""

from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import softmax_config
from colibrid.formats.families.common.gguf_names import ATTENTION, MOE, QK_NORMS

FAMILY = Family(Architecture("olmoe", softmax_config, ATTENTION | QK_NORMS | MOE), defaults={"num_experts_per_tok": 8})
