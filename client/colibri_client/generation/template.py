"""The model's own chat template, in a sandbox, with the settings and helpers that transformers gives it."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from colibri_client.generation import glm_template
from colibri_client.generation.messages import Message, Tool
from colibri_client.generation.reasoning import without_reasoning
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.generation.tools.choice import syntax_of
from colibri_client.generation.tools.syntax import Syntax, Turn
from colibri_client.models import family_of
from colibrid import protocol
from colibrid.errors import ColibriError

# Families differ in what their templates call it.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class _GivenTurn(protocol.Turn, forbid_unknown_fields=True):
    """A key that was passed over could not be given a meaning later."""


def now() -> datetime:
    return datetime.now()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_source(documents: Mapping[str, str], tokenizer: Tokenizer) -> str:
    source = documents.get("chat_template.jinja") or tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        named = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
        source = named.get("default")
    if not isinstance(source, str) and family_of(documents["config.json"]) == glm_template.FAMILY:
        return glm_template.find()
    if not isinstance(source, str):
        raise ColibriError("this model has no chat template. Use `run --raw`, or `colibrid add --chat-template FILE`")
    return source


def _declaration(tool: Tool) -> Turn:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _turns(messages: list[Message]) -> list[Turn]:
    turns, names = [], {}
    for message in messages:
        turn: Turn = {"role": message.role, "content": message.content}
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        for call in message.calls:
            names[call.id], function = call.name, {"name": call.name, "arguments": call.arguments}
            turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        if message.call_id:
            turn |= {"tool_call_id": message.call_id, "name": names.get(message.call_id, "")}
        turns.append(turn)
    return turns


class ChatTemplate:
    def __init__(self, documents: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse}
        self._source = _find_source(documents, tokenizer)
        try:
            self._template = sandbox.from_string(self._source, helpers | tokenizer.named_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise ColibriError(f"line {error.lineno} of the chat template: {error.message}") from error

    @functools.cached_property
    def syntax(self) -> Syntax:
        """Of its tool calls."""
        return syntax_of(self._source, self._tokenizer.controls)

    def encode(
        self, messages: Sequence[Mapping[str, str]], think: bool | None = None, time: datetime | None = None
    ) -> list[int]:
        """The prompt for the assistant's next turn. Without `think` the template decides."""
        if not isinstance(think, bool | None):
            raise ColibriError(f"think must be True, False or None, not {think!r:.100}")
        try:
            turns = msgspec.convert(messages, list[_GivenTurn])
        except msgspec.ValidationError as error:
            raise ColibriError(f"bad messages: {error}") from error
        return self.encode_with_tools([Message(turn.role, turn.content) for turn in turns], [], think, time)

    def encode_with_tools(
        self,
        messages: list[Message],
        tools: list[Tool],
        think: bool | None,
        time: datetime | None = None,
        begun: str = "",
    ) -> list[int]:
        """`begun` is the start of the assistant's turn, for the model to go on from."""
        if not messages:
            raise ColibriError("there are no messages to answer")
        turns, declarations = self._defused(_turns(messages)), self._defused([_declaration(tool) for tool in tools])
        if tools or any(message.calls for message in messages):
            turns = self.syntax.adapt(turns, declarations)
        settings: dict[str, object] = {} if think is None else dict.fromkeys(_THINKING_SWITCHES, think)
        settings["strftime_now"] = (time or now()).strftime
        try:
            text = self._template.render(
                settings, messages=turns, tools=declarations or None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can fail like any other
            raise ColibriError(f"the chat template refused these messages: {error}") from error
        return self._tokenizer.encode_rendered(without_reasoning(text) + self._defused(begun) if begun else text)

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defused(key): self._defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._defused(each) for each in value]
        return self._tokenizer.defuse(value) if isinstance(value, str) else value
