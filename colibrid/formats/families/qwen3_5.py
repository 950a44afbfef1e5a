"""Alibaba's multimodal dense Qwen3.5 and 3.6. Its GGUFs hold only the text model."""

from colibrid.formats.families import qwen3_5_text

FAMILY = qwen3_5_text.FAMILY._replace(gguf=None, is_multimodal=True)
