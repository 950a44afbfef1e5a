"""Alibaba's multimodal Qwen3.8-Flash-Next, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import qwen4_exp_text

FAMILY = qwen4_exp_text.FAMILY._replace(gguf=None, is_multimodal=True)
