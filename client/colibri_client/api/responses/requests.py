"""A request for a response."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from colibri_client.api.constraint_fields import Format, Spellings
from colibri_client.api.generation_request import Choice, GenerationRequest, Json
from colibri_client.api.responses.input_items import messages_of
from colibri_client.api.responses.tools import ToolChoice, declared_by_function, toolset_of
from colibri_client.api.responses.writer import ResponsesWriter
from colibri_client.api.shared_fields import ConversationBody
from colibri_client.api.unsupported_fields import IdleValues
from colibri_client.chat.messages import MAX_MESSAGES, MAX_TOOLS, Message
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("temperature", "tool_choice", "tools", "top_p"),
)


class _Text(Struct):
    format: Format | None = None
    verbosity: str | None = None


class ResponsesBody(ConversationBody, kw_only=True):
    unsupported: ClassVar[IdleValues] = {
        "background": (False,),
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt", "messages", "moderation", "image"), ()),
    }

    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] = field(default_factory=dict)
    include: list[str] = field(default_factory=list)
    text: _Text = field(default_factory=_Text)
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def spellings(self) -> Spellings:
        return super().spellings() | {"text.format": (self.text.format, Format.grammar)}

    def to_requests(self) -> list[GenerationRequest]:
        if self.previous_response_id:  # The server puts that response's items in its place.
            raise ColibriError("previous_response_id needs a server, which keeps responses. Send all of the input")
        if "message.output_text.logprobs" in self.include:
            raise ColibriError("logprobs are not supported on this route. Use /v1/chat/completions")
        if self.text.verbosity not in (None, "medium"):
            raise ColibriError("text.verbosity is not supported. Leave it out, and ask for a length in the prompt")
        messages = messages_of(self.items)
        if messages and self.instructions:
            messages.insert(0, Message("system", self.instructions))
        toolset = toolset_of(self.tools, self.tool_choice, self.parallel_tool_calls)
        return [GenerationRequest(self.options(), messages, toolset, self.rendering())]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponsesWriter:
        echoed = {name: msgspec.to_builtins(getattr(self, name)) for name in _ECHOED} | {"model": runner.name}
        encodes_reasoning = "reasoning.encrypted_content" in self.include
        return ResponsesWriter(echoed, choices[0].report, declared_by_function(self.tools), encodes_reasoning)
