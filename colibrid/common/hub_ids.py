"""Telling a hub id from a path. `REPO:QUANT` is a GGUF, and ollama's `hf.co/` may go before either."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(:\w[\w./-]*)?", re.ASCII)


def hub_id(text: str) -> str | None:
    """In its usual spelling. Something that exists here is a path, whatever it looks like."""
    match = _HUB_ID.fullmatch(text)
    if not match or Path(text).exists() or match[1].endswith(".gguf"):
        return None
    return match[1] + (match[2] or "").upper()


def is_hub_id(text: str) -> bool:
    return hub_id(text) is not None


def names_gguf(repository: str) -> bool:
    return ":" in repository
