"""What `colibrid set` stores for a model, and how each value is written on a command line."""

import shlex
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from colibrid.common.errors import ColibriError

MAX_STOPS = 64
MAX_IMAGE_TOKENS = 16384
MAX_SYSTEM_CHARACTERS = 1 << 17

Count = Annotated[int, Meta(ge=0, le=1 << 40)]
Positive = Annotated[int, Meta(ge=1, le=1 << 40)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Stops = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=1024)], ...], Meta(max_length=MAX_STOPS)]

_SWITCH_WORDS = {"on": "true", "yes": "true", "off": "false", "no": "false"}


class ModelDefaults(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """None is not set. It is stored as it is, so its fields are part of a format."""

    system: Annotated[str, Meta(max_length=MAX_SYSTEM_CHARACTERS)] | None = None
    think: bool | None = None
    context: Positive | None = None
    max_tokens: Positive | None = None
    reasoning_budget: Count | None = None
    temperature: Temperature | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)] | None = None
    stop: Stops | None = None
    image_tokens: Annotated[int, Meta(ge=1, le=MAX_IMAGE_TOKENS)] | None = None

    def values(self) -> dict[str, Any]:
        return {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}

    def pairs(self) -> list[str]:
        """As the arguments that would set them."""
        return [
            f"{key}={shlex.quote(each) if isinstance(each, str) else str(each).lower()}"
            for key, value in self.values().items()
            for each in (value if isinstance(value, tuple) else [value])
        ]

    def options(self) -> dict[str, Any]:
        """Those that are about generating an answer, and not about its prompt."""
        return {key: value for key, value in self.values().items() if key in OPTION_KEYS}


KEYS = ModelDefaults.__struct_fields__
OPTION_KEYS = tuple(key for key in KEYS if key not in ("system", "think", "context", "image_tokens"))


def parse_key(text: str) -> str:
    """A key may be spelled as its flag is."""
    key = text.strip().lower().replace("-", "_")
    if key not in KEYS:
        raise ColibriError(f"there is no key {text!r:.100}. The keys are {', '.join(KEYS)}")
    return key


def parse_value(key: str, *texts: str) -> Any:
    """Only `stop` takes more than one."""
    value: object = texts
    if key != "stop":
        if len(texts) > 1:
            raise ColibriError(f"{key} is given more than once")
        word = texts[0].strip().lower()
        with suppress(ValueError):
            word = str(float(word)) if "." in word else word  # A flag takes .5, and JSON doesn't.
        value = texts[0] if key == "system" else _SWITCH_WORDS.get(word, word) if key == "think" else word
    try:
        return getattr(msgspec.convert({key: value}, ModelDefaults, strict=False), key)
    except msgspec.ValidationError as error:
        expected = str(error).partition(" - at")[0].partition(", got")[0].replace("`", "").replace(" | null", "")
        expected = expected.replace("bool", "true or false")
        raise ColibriError(f"{key} can't be {' '.join(texts)!r:.100}. {expected}") from error
