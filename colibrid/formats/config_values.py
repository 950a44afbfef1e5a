"""A config.json's values, checked as they are read."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from colibrid.common.errors import ColibriError

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 24

T = TypeVar("T")
Config = dict[str, object]
Count = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]
Depth = Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
Taps = Annotated[int, Meta(ge=2, le=64)]  # of a convolution


def shown(value: object) -> str:
    return msgspec.json.encode(value).decode()[:100]


def count_in(config: Config, key: str, limit: int, origin: object, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or not least <= value <= limit:
        raise ColibriError(f"{origin}: {key} must be a whole number from {least} to {limit}, not {shown(value)}")
    return value


def read_as(config: Config, kind: type[T], origin: object) -> T:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise ColibriError(f"{origin}: {error}") from error
