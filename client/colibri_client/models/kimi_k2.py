"""Moonshot's Kimi K2, which runs DeepSeek V3's own code."""

from colibri_client.models.deepseek_v3 import build

__all__ = ["build"]
