"""From a request's items to messages. The reasoning, text and calls of one turn are items in a row."""

import base64
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from colibri_client.api.bodies import convert, parse_arguments
from colibri_client.api.generation_request import Json, left_out, text_only
from colibri_client.api.responses.tools import CUSTOM_ARGUMENT, function_name
from colibri_client.chat.messages import Call, Message
from colibri_client.chat.turns import merged
from colibrid.common.errors import ColibriError

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
# Tells our `encrypted_content` from another server's, which we can't read.
_ENCODED_REASONING = "colibrid-1:"


def encoded_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. Ours hides nothing: the item has the text too."""
    return _ENCODED_REASONING + base64.b64encode(text.encode()).decode()


class _Part(Struct):
    text: str = ""
    refusal: str = ""


def _text(content: str | list[Json] | None, is_result: bool = False) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for given in content:
        if given.get("type") in _TEXT_PARTS:
            part = convert(given, _Part, "an item's content")
            texts.append(part.text or part.refusal)
        elif is_result:
            texts.append(left_out(given))
        else:
            raise text_only(str(given.get("type")))
    return "\n".join(texts)


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json] | None = None

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _text(self.content))


class _ReasoningItem(Struct):
    content: list[Json] | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None

    def _decoded(self) -> str:
        if self.encrypted_content and self.encrypted_content.startswith(_ENCODED_REASONING):
            with suppress(ValueError):
                return base64.b64decode(self.encrypted_content.removeprefix(_ENCODED_REASONING)).decode()
        return ""

    def message(self) -> Message:
        return Message("assistant", "", _text(self.content) or self._decoded() or _text(self.summary))


class _CallItem(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None  # a custom tool's

    def message(self) -> Message:
        arguments = parse_arguments(self.arguments) if self.input is None else {CUSTOM_ARGUMENT: self.input}
        return Message("assistant", "", calls=[Call(function_name(self.namespace, self.name), arguments, self.call_id)])


class _ResultItem(Struct):
    call_id: str
    output: str | list[Json] | None = None

    def message(self) -> Message:
        return Message("tool", _text(self.output, is_result=True), call_id=self.call_id)


_ITEMS: dict[str, type[_MessageItem | _ReasoningItem | _CallItem | _ResultItem]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "custom_tool_call": _CallItem,
    "function_call_output": _ResultItem,
    "custom_tool_call_output": _ResultItem,
}


def type_of(item: Json) -> str:
    """Messages and references may leave theirs out."""
    return str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))


def without_media(item: Json) -> Json:
    """With a note in place of each image or file in a tool's result, as the model would see it."""
    if not isinstance(item.get("output"), list):
        return item
    return item | {"output": _text(convert(item["output"], list[Json], "a tool's output"), is_result=True)}


def messages_of(items: list[Json]) -> list[Message]:
    messages: list[Message] = []
    for index, item in enumerate(items):
        kind = type_of(item)
        if kind == "web_search_call":  # another server's, which has no result to show
            continue
        if kind not in _ITEMS:
            raise ColibriError(f"input[{index}]: an item of type {kind!r:.100} is not supported")
        message = convert(item, _ITEMS[kind], f"input[{index}]").message()
        if message.role == "assistant" and messages and messages[-1].role == "assistant":
            messages[-1] = merged(messages[-1], message)
        else:
            messages.append(message)
    return messages
