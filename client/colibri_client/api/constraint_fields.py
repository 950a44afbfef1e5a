"""The fields that hold an answer to a schema or a grammar, in each server's spelling."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from colibri_client.api.bodies import parse_object
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.lark import from_choices, from_regex, from_schema
from colibrid.common.errors import ColibriError

# By each field's name: its value, and what makes a grammar of that.
Spellings = dict[str, tuple[object, Callable[..., str]]]


def _from_gbnf(text: str) -> str:
    from colibri_client.grammar.gbnf import from_gbnf  # slow to import

    return from_gbnf(text)


def _from_json(schema: Schema | str) -> str:
    """A schema may come as JSON within a string."""
    return from_schema(parse_object(schema, "the schema") if isinstance(schema, str) else schema, is_strict=False)


def _any_object(_: object = None) -> str:
    return from_schema({"type": "object"})


class _NamedSchema(Struct):
    schema: Schema
    strict: bool | None = None


class Format(Struct):
    """OpenAI's `response_format`, and Anthropic's, which has its schema at the top as llama.cpp's may."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Schema | None = None
    strict: bool | None = None

    def grammar(self) -> str:
        """Empty for plain text."""
        named = self.json_schema or (None if self.schema is None else _NamedSchema(self.schema))
        if named and self.type != "text":
            return from_schema(named.schema, is_strict=bool(named.strict or self.strict))
        if self.type == "json_schema":
            raise ColibriError("it has no json_schema")
        return _any_object() if self.type == "json_object" else ""


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: object = None
    whitespace_pattern: object = None
    disable_additional_properties: bool | None = None
    disable_any_whitespace: bool | None = None  # ours has none anyway
    disable_fallback: bool | None = None

    def as_grammar(self) -> str:
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if getattr(self, name):
                raise ColibriError(f"{name} is not supported")
        given: Spellings = {
            "json": (self.json, _from_json),
            "json_object": (self.json_object or None, _any_object),
            "regex": (self.regex, from_regex),
            "choice": (self.choice, from_choices),
            "grammar": (self.grammar, _from_gbnf),
        }
        return _only_grammar(given) or ""


class OutputConfig(Struct):
    """Anthropic's."""

    format: Format | None = None
    effort: str | None = None


def _only_grammar(given: Spellings) -> str | None:
    grammars = {}
    for name, (value, make) in given.items():
        if value is not None and value != "":
            try:
                grammars[name] = make(value)
            except ColibriError as error:
                raise ColibriError(f"{name}: {error}") from error
    # Some clients spell one schema in several ways, for whichever server they meet.
    distinct = {grammar: name for name, grammar in grammars.items() if grammar}
    if len(distinct) > 1:
        raise ColibriError("give {} or {}, not both".format(*distinct.values()))
    return next(iter(distinct), "" if grammars else None)


class ConstraintFields(Struct, kw_only=True):
    grammar: str | None = None  # llama.cpp's
    json_schema: Schema | str | None = None
    response_format: Format | None = None
    output_config: OutputConfig | None = None  # Anthropic's
    output_format: Format | None = None
    structured_outputs: _StructuredOutputs | None = None  # vLLM's
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    regex: str | None = None  # SGLang's
    ebnf: str | None = None
    format: Schema | Literal["json", ""] | None = None  # ollama's

    def constraint(self) -> str | None:
        """None if the request says nothing, and empty if it asks for plain text, whatever the server's default."""
        return _only_grammar(self.spellings())

    def spellings(self) -> Spellings:
        return {
            "grammar": (self.grammar, _from_gbnf),
            "json_schema": (self.json_schema, _from_json),
            "response_format": (self.response_format, Format.grammar),
            "output_config.format": (self.output_config and self.output_config.format, Format.grammar),
            "output_format": (self.output_format, Format.grammar),
            "structured_outputs": (self.structured_outputs, _StructuredOutputs.as_grammar),
            "guided_json": (self.guided_json, _from_json),
            "guided_regex": (self.guided_regex, from_regex),
            "guided_choice": (self.guided_choice, from_choices),
            "guided_grammar": (self.guided_grammar, _from_gbnf),
            "regex": (self.regex, from_regex),
            "ebnf": (self.ebnf, _from_gbnf),
            "format": (self.format, _any_object if self.format == "json" else _from_json),
        }
