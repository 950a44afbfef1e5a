"""A conversation, as every protocol and every chat template can agree on it."""

import secrets
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from colibri_client.grammar.json_types import Schema
from colibri_client.images.files import Image
from colibrid.common.errors import ColibriError

MAX_TOOLS = 1024
MAX_MESSAGES = 16_384

CallEnding = Literal["complete", "incomplete"]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Call(Struct):
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id)


class PartialCall(NamedTuple):
    """A call that is still being written."""

    name: str
    arguments: str  # the start of their JSON


class CallDelta(NamedTuple):
    """What a stream adds to a call."""

    id: str
    name: str
    arguments: str  # more of their JSON
    is_first: bool
    ending: CallEnding | None = None


class Message(Struct):
    role: str
    content: str
    reasoning: str = ""
    calls: list[Call] = []
    call_id: str = ""  # of the call that a tool's message answers
    name: str = ""  # of the speaker, which few templates show
    images: list[Image] = []  # whose markers are in `content`

    def __post_init__(self) -> None:
        if self.images and self.role not in ("user", "tool"):
            raise ColibriError(
                f"only a user's message or a tool's result may have an image, and no {self.role!r:.40} one"
            )


Part = str | Image


def message_of(role: str, parts: Iterable[Part], **fields: Any) -> Message:
    """Texts in a row get a line each. As in the makers' templates, nothing parts an image from its neighbours."""
    pieces = []
    images = []
    follows_text = False
    for part in parts:
        if isinstance(part, Image):
            pieces.append(part.marker)
            images.append(part)
        else:
            pieces += ["\n", part] if follows_text else [part]
        follows_text = isinstance(part, str)
    return Message(role, "".join(pieces), images=images, **fields)


class Tool(Struct):
    name: str
    description: str
    parameters: Schema
    is_strict: bool = False


class Toolset(Struct):
    tools: list[Tool]
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # the one that must be called
    is_parallel: bool = True
