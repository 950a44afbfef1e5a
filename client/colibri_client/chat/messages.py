"""A conversation, as every protocol and every chat template can agree on it."""

import secrets
from typing import Any, Literal

from msgspec import Struct, field

from colibri_client.grammar.json_types import Schema

MAX_TOOLS = 1024
MAX_MESSAGES = 16_384


class Call(Struct):
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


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
