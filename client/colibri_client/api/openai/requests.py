"""Requests in OpenAI's protocol."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from colibri_client.api.bodies import convert, parse_arguments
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
from colibri_client.api.openai.writers import ChatWriter, CompletionWriter
from colibri_client.api.shared_fields import Body, ConversationBody
from colibri_client.chat.infill import Infill
from colibri_client.chat.messages import MAX_MESSAGES, MAX_TOOLS, Call, Message, Part, Tool, Toolset, message_of
from colibri_client.chat.template import Rendering
from colibri_client.engine.runner import Runner
from colibri_client.generation.options import MAX_LOGPROBS
from colibri_client.grammar.json_types import Schema
from colibrid.common.errors import ColibriError

DEFAULT_COMPLETION_TOKENS = 16  # the protocol's own
MAX_CHOICES = 256  # of one request, for all its prompts

_Samples = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    arguments: str | dict[str, Any] | None = None


class _Tool(Struct):
    """A declaration, a choice or a call."""

    function: _Function
    type: Literal["function"] | None = None
    id: str | None = None

    def call(self) -> Call:
        given = self.function.arguments or {}
        return Call(self.function.name, parse_arguments(given) if isinstance(given, str) else given, self.id or "")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's spelling
    thinking: str | None = None  # ollama's
    tool_calls: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None  # ollama's
    prefix: bool | None = None  # Mistral's and DeepSeek's way to have a last message continued
    partial: bool | None = None  # Moonshot's
    function_call: Any = None
    images: list[Any] | None = None  # ollama's, which come before the text
    audio: Any = None

    def _part_of(self, given: Json) -> Part:
        if given.get("type") == "image_url":
            image = given.get("image_url")
            return image_part(image.get("url") if isinstance(image, dict) else image, self.role == "tool")
        if given.get("type") == "image" and isinstance(source := given.get("source"), dict):  # Anthropic's shape
            return image_part(source.get("data"), self.role == "tool")
        if self.role == "tool" and given.get("type") != "text":
            return left_out(given)
        part = convert(given, _Part, "a message's content")
        if part.type not in ("text", "refusal"):
            raise unsupported_content(part.type)
        return part.text or part.refusal or ""

    def message(self) -> Message:
        if self.function_call:
            raise ColibriError("a message's function_call is not supported. Use tool_calls")
        if self.audio:
            raise unsupported_content("audio")
        parts = [image_part(each, self.role == "tool") for each in self.images or []]
        parts += [self.content] if isinstance(self.content, str) else map(self._part_of, self.content or [])
        return message_of(
            "system" if self.role == "developer" else self.role,
            parts if any(parts) else [self.refusal or ""],
            reasoning=self.reasoning_content or self.reasoning or self.thinking or "",
            calls=[each.call() for each in self.tool_calls or []],
            call_id=self.tool_call_id or "",
            name=self.name or self.tool_name or "",
        )


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatBody(ConversationBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    n: _Samples = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # either way a chat has the start token once

    def _toolset(self) -> Toolset:
        functions = [tool.function for tool in self.tools]
        tools = [
            Tool(each.name, each.description or "", each.parameters or {}, bool(each.strict)) for each in functions
        ]
        if isinstance(self.tool_choice, _Tool):
            return Toolset(tools, "required", self.tool_choice.function.name, is_parallel=False)
        return Toolset(tools, self.tool_choice, None, self.parallel_tool_calls)

    def rendering(self) -> Rendering:
        is_prefix = any(last.prefix or last.partial for last in self.messages[-1:])
        if self.continue_final_message or is_prefix:
            if self.add_generation_prompt:
                raise ColibriError("give continue_final_message or add_generation_prompt, not both")
            return replace(super().rendering(), ending="continued")
        return replace(super().rendering(), ending="closed" if self.add_generation_prompt is False else "new turn")

    def to_requests(self) -> list[GenerationRequest]:
        options = self.options() | {"logprobs": self.top_logprobs if self.logprobs else None}
        messages = [each.message() for each in self.messages]
        request = GenerationRequest(options, messages, checked_toolset(self._toolset()), self.rendering())
        return [replace(request, sample=sample) for sample in range(self.n)]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        return ChatWriter(runner, choices, self.n, self.logprobs, bool(self.stream_options.include_usage))


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    n: _Samples = 1
    logprobs: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True

    def _prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [each for each in self.prompt if isinstance(each, int)]
        if len(tokens) == len(self.prompt):
            return [tokens]
        if tokens:
            raise ColibriError("prompt must be a text, a list of token ids, or a list of either")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ColibriError(f"the prompts times n are over the limit of {MAX_CHOICES}. Send several requests")
        return [each for each in self.prompt if not isinstance(each, int)]

    def _with_suffix(self, prompt: str | list[int]) -> str | list[int] | Infill:
        if not self.suffix:
            return prompt
        if not isinstance(prompt, str):
            raise ColibriError("suffix needs a prompt of text, not of token ids")
        return Infill(prompt, self.suffix)

    def to_requests(self) -> list[GenerationRequest]:
        options = self.options() | {"logprobs": self.logprobs, "raw": True}
        if options["max_tokens"] is None:
            options["max_tokens"] = DEFAULT_COMPLETION_TOKENS
        return [
            GenerationRequest(
                options, raw_prompt=self._with_suffix(prompt), adds_start=self.add_special_tokens, sample=sample
            )
            for prompt in self._prompts()
            for sample in range(self.n)
        ]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        has_usage = bool(self.stream_options.include_usage)
        return CompletionWriter(runner, choices, self.n, self.logprobs is not None, has_usage)
