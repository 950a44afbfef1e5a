"""A conversation, as every protocol and every chat template can agree on it."""

import secrets
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from colibri_client.grammar.json_types import Schema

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
