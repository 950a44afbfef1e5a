"""Requests in OpenAI's protocol, with the extra fields that llama.cpp and vLLM have made common."""

import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from colibri_client.api.bodies import parse_object
from colibri_client.api.openai_replies import ChatWriter, CompletionWriter
from colibri_client.api.questions import Body, Question, Writer, checked_toolset, text_only
from colibri_client.generation.grammars import from_schema
from colibri_client.generation.messages import MAX_TOOLS, Call, Message, Schema, Tool, Toolset
from colibri_client.generation.options import MAX_LOGPROBS
from colibri_client.generation.report import Report
from colibri_client.runner import Runner
from colibrid.errors import ColibriError

DEFAULT_COMPLETION_TOKENS = 16  # the protocol's own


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
        name, arguments = self.function.name, self.function.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = parse_object(arguments, name)
            except ColibriError:  # another model's slip, which the client will send with every later turn
                arguments = {"unparsed": arguments}
        return Call(name, arguments, self.id or "")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        parts = [_Part("text", self.content)] if isinstance(self.content, str) else self.content or []
        if others := [part.type for part in parts if part.type not in ("text", "refusal")]:
            raise text_only(others[0])
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text or part.refusal or "" for part in parts),
            self.reasoning_content or "",
            [each.call() for each in self.tool_calls or []],
            self.tool_call_id or "",
        )


class _NamedSchema(Struct):
    schema: Schema


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _TemplateOptions(Struct):
    enable_thinking: bool | None = None


class _Sampling(Body, kw_only=True):
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    max_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: _Format | None = None
    grammar: str = ""
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None

    def _grammar(self) -> str | None:
        """Empty where the request asks for plain text, whatever the server's default."""
        wanted = self.response_format or _Format("text")
        if self.grammar:
            from colibri_client.generation.gbnf import from_gbnf

            if wanted.type != "text":
                raise ColibriError("give grammar or response_format, not both")
            return from_gbnf(self.grammar)
        if wanted.type == "json_schema":
            if not wanted.json_schema:
                raise ColibriError("response_format has no json_schema")
            return from_schema(wanted.json_schema.schema)
        if wanted.type == "json_object":
            return from_schema({"type": "object"})
        return "" if self.response_format else None

    def options(self, max_tokens: int | None, logprobs: int | None, **unsupported: object) -> dict[str, object]:
        if asked := [name for name, value in {"n above 1": self.n != 1, **unsupported}.items() if value]:
            raise ColibriError(f"{asked[0]} is not supported")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        same = ("temperature", "top_p", "min_p", "seed", "logit_bias", "ignore_eos")
        penalties = ("frequency_penalty", "presence_penalty", "repetition_penalty")
        return {name: getattr(self, name) for name in same + penalties} | {
            "max_tokens": sys.maxsize if max_tokens == -1 else max_tokens,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "stop": None if stops is None else list(filter(None, stops)),
            "logprobs": logprobs,
            "grammar": self._grammar(),
            "prompt_cache": self.cache_prompt,
        }


class ChatBody(_Sampling, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateOptions = field(default_factory=_TemplateOptions)
    functions: list[Any] = field(default_factory=list)
    audio: Any = None
    web_search_options: Any = None

    def _toolset(self) -> Toolset:
        functions = [tool.function for tool in self.tools]
        tools = [
            Tool(each.name, each.description or "", each.parameters or {}, bool(each.strict)) for each in functions
        ]
        if isinstance(self.tool_choice, _Tool):
            return Toolset(tools, "required", self.tool_choice.function.name, is_parallel=False)
        return Toolset(tools, self.tool_choice, None, self.parallel_tool_calls)

    def question(self) -> Question:
        options = self.options(
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            self.top_logprobs if self.logprobs else None,
            functions=self.functions,
            audio=self.audio,
            web_search_options=self.web_search_options is not None,
        )
        think = self.reasoning_effort != "none" if self.reasoning_effort else self.chat_template_kwargs.enable_thinking
        return Question(options, [each.message() for each in self.messages], checked_toolset(self._toolset()), think)

    def writer(self, runner: Runner, report: Report) -> Writer:
        return ChatWriter(runner, report, self.logprobs, bool(self.stream_options.include_usage))


class CompletionBody(_Sampling, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1

    def _prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(tokens := [each for each in self.prompt if isinstance(each, int)]) == len(self.prompt):
            return tokens
        if len(self.prompt) > 1 or isinstance(only := self.prompt[0], int):
            raise ColibriError("several prompts in one request are not supported. Send them at once: they are batched")
        return only

    def question(self) -> Question:
        max_tokens = DEFAULT_COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        options = self.options(max_tokens, self.logprobs, echo=self.echo, suffix=self.suffix, best_of=self.best_of != 1)
        return Question(options | {"raw": True}, raw_prompt=self._prompt())

    def writer(self, runner: Runner, report: Report) -> Writer:
        return CompletionWriter(runner, report, self.logprobs is not None, bool(self.stream_options.include_usage))
