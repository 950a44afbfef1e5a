"""Requests in Anthropic's protocol."""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from colibri_client.api.anthropic_replies import MessageWriter
from colibri_client.api.bodies import convert
from colibri_client.api.questions import Body, Question, Writer, checked_toolset, text_only
from colibri_client.generation.grammars import from_schema
from colibri_client.generation.messages import MAX_TOOLS, Call, Message, Schema, Tool, Toolset
from colibri_client.generation.report import Report
from colibri_client.runner import Runner
from colibrid.errors import ColibriError

# Claude Code starts its system prompt with this line. It differs between requests, and would spoil every prefix.
_ATTRIBUTION = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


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


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _text(blocks: list[_Block]) -> str:
    if others := [block.type for block in blocks if block.type != "text"]:
        raise text_only(others[0])
    return "\n".join(block.text for block in blocks)


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def messages(self) -> Iterator[Message]:
        """Each tool's result is a message of its own."""
        blocks = _blocks(self.content)
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = result.content or ""
            text = content if isinstance(content, str) else _text(convert(content, list[_Block], "a tool_result"))
            yield Message("tool", "Error: " * bool(result.is_error) + text, call_id=result.tool_use_id)
        if len(results) < len(blocks) or not results:
            yield Message(
                self.role,
                _text([block for block in blocks if block.type not in _NOT_TEXT]),
                "".join(block.thinking for block in blocks),
                [Call(block.name, block.input, block.id) for block in blocks if block.type == "tool_use"],
            )


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    type: str | None = None
    description: str | None = None
    input_schema: Schema = {}
    strict: bool | None = None

    def tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise ColibriError(f"the built-in tool {self.type!r:.100} is not supported. Give each tool a schema")
        return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = "disabled"


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Schema


class _Output(Struct):
    format: _Format | None = None


class MessageBody(Body, kw_only=True):
    messages: list[_Message]
    system: str | list[_Block] = field(default_factory=list)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking = field(default_factory=_Thinking)
    output_config: _Output = field(default_factory=_Output)

    def _toolset(self) -> Toolset:
        tools, choice = [each.tool() for each in self.tools], self.tool_choice
        if choice.type == "tool":
            return Toolset(tools, "required", choice.name, is_parallel=False)
        kind = "required" if choice.type == "any" else choice.type
        return Toolset(tools, kind, None, not choice.disable_parallel_tool_use)

    def _messages(self) -> Iterator[Message]:
        """Those of one role in a row are one turn."""
        for role, run in itertools.groupby(self.messages, lambda message: message.role):
            yield from _Message(role, [block for message in run for block in _blocks(message.content)]).messages()

    def question(self) -> Question:
        messages = list(self._messages())
        is_begun = messages and messages[-1].role == "assistant" and not messages[-1].calls
        begun = messages.pop().content if is_begun else ""
        if begun and self.output_config.format:
            raise ColibriError("an answer that is held to a format can't be begun. Leave out the last message")
        if messages and (text := _ATTRIBUTION.sub("", _text(_blocks(self.system)))):
            messages.insert(0, Message("system", text))
        options = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p", "top_k")} | {
            "stop": self.stop_sequences,
            "raw": bool(begun),
            "grammar": "" if begun else self.output_config.format and from_schema(self.output_config.format.schema),
        }
        think = self.thinking.type != "disabled" and not begun
        return Question(options, messages, checked_toolset(self._toolset()), think, begun)

    def writer(self, runner: Runner, report: Report) -> Writer:
        return MessageWriter(runner.name, report)
