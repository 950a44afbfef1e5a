"""Alibaba's multimodal dense Qwen3.5 and 3.6, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import qwen3_5_text

FAMILY = qwen3_5_text.FAMILY._replace(gguf=None, is_multimodal=True)
