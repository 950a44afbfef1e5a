"""ollama's `keep_alive`: how long a model stays loaded after a request."""

import math
import re

from colibrid.common.errors import ColibriError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS)})"
_DURATION = re.compile(rf"[-+]?(?:0|(?:{_PART})+)", re.ASCII)  # as Go writes one
_MAX_CHARACTERS = 100


def keep_alive_seconds(given: str | float | None) -> float | None:
    """From seconds, or a duration such as "1h30m". A negative one means for ever."""
    if given is None:
        return None
    if not isinstance(given, str):
        return math.inf if given < 0 else given
    if len(given) > _MAX_CHARACTERS or not _DURATION.fullmatch(given):
        raise ColibriError(f'keep_alive can\'t be {given!r:.100}. Give a number of seconds, or a duration like "10m"')
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, given))
    return math.inf if seconds and given.startswith("-") else seconds
