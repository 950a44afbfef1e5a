"""Telling a hub id from a path. `REPO:QUANT` is a GGUF, and ollama's `hf.co/` may go before either."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*(?::\w[\w.-]*)?)", re.ASCII)


def hub_id(text: str) -> str | None:
    """Something that exists here is a path, whatever it looks like."""
    match = _HUB_ID.fullmatch(text)
    return match[1] if match and not Path(text).exists() and not match[1].partition(":")[0].endswith(".gguf") else None


def is_hub_id(text: str) -> bool:
    return hub_id(text) is not None
