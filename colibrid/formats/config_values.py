"""A config.json's values, checked as they are read."""

import msgspec

from colibrid.common.errors import ColibriError

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 24

Config = dict[str, object]


def shown(value: object) -> str:
    return msgspec.json.encode(value).decode()[:100]


def count_in(config: Config, key: str, limit: int, origin: object, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or not least <= value <= limit:
        raise ColibriError(f"{origin}: {key} must be a whole number from {least} to {limit}, not {shown(value)}")
    return value
