"""Moonshot's Kimi K2, which is DeepSeek V3 under another name. Its GGUFs are `deepseek2` files."""

from colibrid.formats.families import deepseek_v3

FAMILY = deepseek_v3.FAMILY._replace(gguf=None, gguf_family="deepseek_v3")
