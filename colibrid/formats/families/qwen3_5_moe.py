"""Alibaba's multimodal Qwen3.5 and 3.6 MoE. Its GGUFs hold only the text model."""

from colibrid.formats.families import qwen3_5_moe_text

FAMILY = qwen3_5_moe_text.FAMILY._replace(gguf=None, is_multimodal=True)
