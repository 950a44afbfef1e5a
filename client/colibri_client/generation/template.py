"""The model's own chat template, in a sandbox, with the settings and helpers that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from colibri_client.generation import glm_template
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.models import family_of
from colibrid.errors import ColibriError

# Families differ in what their templates call it.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Message(msgspec.Struct):
    role: str
    content: str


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


class ChatTemplate:
    def __init__(self, documents: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse}
        try:
            self._template = sandbox.from_string(_find_source(documents, tokenizer), helpers | tokenizer.named_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise ColibriError(f"line {error.lineno} of the chat template: {error.message}") from error

    def encode(
        self, messages: Sequence[Mapping[str, str]], think: bool | None = None, time: datetime | None = None
    ) -> list[int]:
        """The prompt for the assistant's next turn. Without `think` the template decides."""
        if not isinstance(think, bool | None):
            raise ColibriError(f"think must be True, False or None, not {think!r:.100}")
        try:
            checked = msgspec.convert(messages, list[Message])
        except msgspec.ValidationError as error:
            raise ColibriError(f"bad messages: {error}") from error
        if not checked:
            raise ColibriError("there are no messages to answer")
        defuse = self._tokenizer.defuse
        turns = [{"role": defuse(message.role), "content": defuse(message.content)} for message in checked]
        settings: dict[str, object] = {} if think is None else dict.fromkeys(_THINKING_SWITCHES, think)
        settings["strftime_now"] = (time or now()).strftime
        try:
            text = self._template.render(
                settings, messages=turns, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can fail like any other
            raise ColibriError(f"the chat template refused these messages: {error}") from error
        return self._tokenizer.encode_rendered(text)
