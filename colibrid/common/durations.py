"""Lengths of time as people write them."""

import re

from colibrid.common.errors import ColibriError

_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhd]?)", re.IGNORECASE | re.ASCII)
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    match = _DURATION.fullmatch(text.strip())
    if match is None:
        raise ColibriError(f"{text!r} is not a length of time. Write it like 90s, 10m, 2h or a number of seconds")
    return float(match[1]) * _UNIT_SECONDS[match[2].lower()]
