"""Alibaba's multimodal Qwen3.8-Flash-Next. Its GGUFs hold only the text model."""

from colibrid.formats.families import qwen4_exp_text

FAMILY = qwen4_exp_text.FAMILY._replace(gguf=None, is_multimodal=True)
