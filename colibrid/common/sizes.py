"""Sizes as people write and read them."""

import re
from fractions import Fraction
from typing import Literal

from colibrid.common.errors import ColibriError

SizeOrAuto = int | Literal["auto"]

MIB = 1 << 20
GIB = 1 << 30
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([kmgt])(ib|b)?|b)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """G and GiB are 2^30; GB is 10^9."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ColibriError(f"{text!r} is not a size. Write it like 8G, 8GB, 8GiB, 512m or a number of bytes")
    number, prefix, suffix = match.groups("")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if suffix.lower() == "b" else 1024) ** power)


def parse_size_or_auto(text: str) -> SizeOrAuto:
    return "auto" if text.strip().lower() == "auto" else parse_size(text)


def format_size(nbytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"


def format_flag(nbytes: int) -> str:
    """A value for `--ram` that is at least this size."""
    return f"{-(-nbytes // MIB)}M"


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
