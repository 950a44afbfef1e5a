"""Telling a hub id from a path."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(text: str) -> bool:
    """Something that exists here is a path, whatever it looks like."""
    return bool(_HUB_ID.fullmatch(text)) and not Path(text).exists()
