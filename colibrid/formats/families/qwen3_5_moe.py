"""Alibaba's multimodal Qwen3.5 and 3.6 MoE, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import qwen3_5_moe_text

FAMILY = qwen3_5_moe_text.FAMILY._replace(gguf=None, is_multimodal=True)
