"""From a request's items to messages. The reasoning, text and calls of one turn are items in a row."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from colibri_client.api.bodies import convert, parse_arguments
from colibri_client.api.generation_request import Json, image_part, left_out, unsupported_content
from colibri_client.api.responses.tools import CUSTOM_ARGUMENT, function_name
from colibri_client.chat.messages import Call, Message, Part, message_of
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


def _parts(content: str | list[Json] | None, is_result: bool = False) -> Iterator[Part]:
    if not isinstance(content, list):
        yield content or ""
        return
    for given in content:
        if given.get("type") in _TEXT_PARTS:
            part = convert(given, _Part, "an item's content")
            yield part.text or part.refusal
        elif given.get("type") == "input_image":
            yield image_part(given.get("image_url"), is_result)
        elif is_result:
            yield left_out(given)
        else:
            raise unsupported_content(str(given.get("type")))


def _text(content: list[Json] | None) -> str:
    return message_of("assistant", _parts(content)).content


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json] | None = None

    def message(self) -> Message:
        return message_of("system" if self.role == "developer" else self.role, _parts(self.content))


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
        return message_of("tool", _parts(self.output, is_result=True), call_id=self.call_id)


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


def without_files(item: Json) -> Json:
    """With a note in place of each file in a tool's result, as the model would see it."""
    if not isinstance(item.get("output"), list):
        return item
    given = convert(item["output"], list[Json], "a tool's output")
    usable = (*_TEXT_PARTS, "input_image")
    return item | {"output": [x if x.get("type") in usable else {"type": "text", "text": left_out(x)} for x in given]}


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
