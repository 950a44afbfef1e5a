"""Requests in Anthropic's protocol."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from colibri_client.api.anthropic.writers import MessageWriter
from colibri_client.api.bodies import convert
from colibri_client.api.generation_request import (
    Choice,
    GenerationRequest,
    Json,
    ResponseWriter,
    checked_toolset,
    image_part,
    left_out,
    unsupported_content,
)
from colibri_client.api.shared_fields import ConversationBody
from colibri_client.chat.messages import MAX_MESSAGES, MAX_TOOLS, Call, Message, Part, Tool, Toolset, message_of
from colibri_client.engine.runner import Runner
from colibri_client.grammar.json_types import Schema
from colibrid.common.errors import ColibriError

# Claude Code starts its system prompt with this line. It differs between requests, and would spoil every prefix.
_ATTRIBUTION = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_NOT_CONTENT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool | None = None
    content: Any = None  # its shape depends on the type
    source: Any = None  # likewise


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _parts(blocks: list[_Block], is_result: bool = False) -> Iterator[Part]:
    for block in blocks:
        if block.type == "image":
            yield image_part(block.source.get("data") if isinstance(block.source, dict) else None, is_result)
        elif block.type != "text":
            raise unsupported_content(block.type)
        elif block.text:  # a stream may have had empty ones
            yield block.text


def _result_message(result: _Block) -> Message:
    content = result.content or ""
    if not isinstance(content, str):
        given = convert(content, list[Json], "a tool_result")
        usable = [x if x.get("type") in ("text", "image") else {"type": "text", "text": left_out(x)} for x in given]
        content = convert(usable, list[_Block], "a tool_result")
    message = message_of("tool", _parts(_blocks(content), is_result=True), call_id=result.tool_use_id)
    if result.is_error:
        message.content = f"Error: {message.content}"
    return message


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def messages(self) -> Iterator[Message]:
        """Each tool's result is a message of its own."""
        blocks = _blocks(self.content)
        results = [block for block in blocks if block.type == "tool_result"]
        yield from map(_result_message, results)
        if len(results) < len(blocks) or not results:
            yield message_of(
                self.role,
                _parts([block for block in blocks if block.type not in _NOT_CONTENT]),
                reasoning="".join(block.thinking for block in blocks),
                calls=[Call(block.name, block.input, block.id) for block in blocks if block.type == "tool_use"],
            )


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    type: str | None = None
    description: str | None = None
    input_schema: Schema = {}
    strict: bool | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise ColibriError(f"the built-in tool {self.type!r:.100} is not supported. Give each tool a schema")
        return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Turns(Struct):
    value: Annotated[int, Meta(ge=1)] = 1
    type: str = "thinking_turns"


class _Edit(Struct):
    type: str
    keep: Json | Literal["all"] | None = None

    def apply(self, messages: list[Message]) -> None:
        """Clear the reasoning of all but the last few turns. A turn runs from one message of the user's to the next."""
        if not self.type.startswith("clear_thinking"):
            raise ColibriError(f"context_management: {self.type!r:.100} is not supported. Leave it out")
        if self.keep == "all" or (keep := convert(self.keep or {}, _Turns, "context_management")).type == "all":
            return
        turns_seen, has_reasoned = 0, False
        for message in reversed(messages):
            if turns_seen >= keep.value:
                message.reasoning = ""
            has_reasoned |= bool(message.reasoning)
            if message.role == "user" and has_reasoned:
                turns_seen = turns_seen + 1
                has_reasoned = False


class _ContextManagement(Struct):
    edits: list[_Edit] = field(default_factory=list)


class MessageBody(ConversationBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
    system: str | list[_Block] = field(default_factory=list)
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    context_management: _ContextManagement = field(default_factory=_ContextManagement)

    def _loaded_tools(self) -> list[_Tool]:
        """A deferred tool is left out until a tool search has named it. With no tool to search with, none is."""
        blocks = [block for message in self.messages for block in _blocks(message.content)]
        parts = [part for block in blocks if isinstance(block.content, list) for part in block.content]
        named = {self.tool_choice.name, *(block.name for block in blocks)}
        named |= {str(part.get("tool_name")) for part in parts if isinstance(part, dict)}
        return [tool for tool in self.tools if not tool.defer_loading or tool.name in named] or self.tools

    def _toolset(self) -> Toolset:
        tools = [each.tool() for each in self._loaded_tools()]
        choice = self.tool_choice
        if choice.type == "tool":
            return Toolset(tools, "required", choice.name, is_parallel=False)
        kind = "required" if choice.type == "any" else choice.type
        return Toolset(tools, kind, None, not choice.disable_parallel_tool_use)

    def _messages(self) -> Iterator[Message]:
        """Those of one role in a row are one turn."""
        for role, run in itertools.groupby(self.messages, lambda message: message.role):
            yield from _Message(role, [block for message in run for block in _blocks(message.content)]).messages()

    def to_requests(self) -> list[GenerationRequest]:
        messages = list(self._messages())
        for edit in self.context_management.edits:
            edit.apply(messages)
        rendering = self.rendering()
        rendering = replace(rendering, think=bool(rendering.think))  # this protocol has it off unless asked for
        if messages and messages[-1].role == "assistant" and not messages[-1].calls:
            if messages[-1].content:
                rendering = replace(rendering, think=False, ending="continued")
            else:
                messages.pop()
        if messages and (text := _ATTRIBUTION.sub("", message_of("system", _parts(_blocks(self.system))).content)):
            messages.insert(0, Message("system", text))
        return [GenerationRequest(self.options(), messages, checked_toolset(self._toolset()), rendering)]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        return MessageWriter(runner.name, choices[0].report)
