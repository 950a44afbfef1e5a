"""The base of every family's tool call syntax: reading calls, and writing a grammar for them."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from colibri_client.chat.messages import Call, Tool
from colibri_client.chat.stops import partial_match_start
from colibri_client.chat.tools.literals import CURSOR, first_literal, literal
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.matcher import check_size

# In an answer's text this goes before a marker that came as its own token. A marker that is spelled out stays text.
MARK = "\ufdd2"
_PRIVATE_MARKS = re.compile("[\ufdd0-\ufdd2]")  # with the tokenizer's two
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # what models call them

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"  # where templates differ in their white space

Turn = dict[str, Any]  # a message, as a chat template takes it
Schemas = Mapping[str, Schema]  # of the arguments, by the tool's name


class BareText(str):
    """An argument that came with no quotes, so that only the schema can tell its type."""


class ParsedCalls(NamedTuple):
    calls: list[Call]
    rest: str = ""
    is_last: bool = True  # before the answer's text goes on


def without_marks(text: str) -> str:
    return _PRIVATE_MARKS.sub("", text)


def before_tags(text: str, start: int, tags: list[str]) -> str:
    """Up to where a bare value that begins at `start` may end: at one of these tags, or what may become one."""
    ends = [end for tag in tags if (end := text.find(tag, start)) >= 0]
    value = text[start : min(ends, default=partial_match_start(text, tags))]
    return text[:start] + value.rstrip()


def call_from(value: object) -> Call:
    match value:
        case {"name": str(name), **rest}:
            beside_name = rest if rest.keys() - {"id", "type"} else {}
            arguments = next((rest[key] for key in _ARGUMENTS if key in rest), beside_name)
            arguments = literal(arguments) if isinstance(arguments, str) and arguments.strip() else arguments or {}
            if isinstance(arguments, dict):
                return Call(name, arguments)
        case {"function": dict(function)}:  # as the tools were declared
            return call_from(function)
    raise ValueError(value)


def json_calls(text: str) -> list[Call]:
    """One object or more, perhaps in a list or a code fence, and perhaps with a closing brace too many."""
    rest = re.sub(r"\A```(?:json)?|```\Z", "", text.strip())
    calls = list[Call]()
    while rest or not calls:
        value, rest = first_literal(rest)
        calls += map(call_from, value if isinstance(value, list) else [value])
        rest = rest.lstrip(" \t\r\n,}")
    return calls


class Rules:
    """Builds a Lark grammar, rule by rule."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def add(self, expression: str, attribute: str = "", prefix: str = "part") -> str:
        """The name of a rule for it."""
        if (expression, attribute) not in self._names:
            self._characters += len(expression)
            check_size(self._characters)
            name = self._names[expression, attribute] = f"{prefix}_{len(self.lines)}"
            self.lines.append(f"{name}{attribute}: {expression}")
        return self._names[expression, attribute]

    def recursive(self, expression_for: Callable[[str], str]) -> str:
        """For an expression that needs its own rule's name. Making it may add other rules."""
        key = (expression_for("self"), "recursive")
        if key not in self._names:
            name = self._names[key] = f"recursive_{len(self._names)}"
            self.lines.append(f"{name}: {expression_for(name)}")
        return self._names[key]

    def once(self, key: str, make: Callable[[], str]) -> str:
        """For a rule that is costly to make, and may be asked for again."""
        if (key, "once") not in self._names:
            self._names[key, "once"] = make()
        return self._names[key, "once"]

    def any_of(self, expressions: list[str]) -> str:
        return self.add(" | ".join(expressions))

    def lexeme(self, expression: str) -> str:
        """Only in one of these can regular expressions be joined by `&` and negated by `~`."""
        return self.add(expression, prefix="PART")


class ToolSyntax(ABC):
    opening: ClassVar[str]
    closing: ClassVar[str] = ""
    inner: ClassVar[tuple[str, ...]] = ()  # other markers, which may be tokens of their own
    other_endings: ClassVar[tuple[str, ...]] = ()  # plain text at which a call may be whole, as it may at the closing
    spelled_openings: ClassVar[tuple[str, ...]] = ()  # that models write in plain tokens
    needs_grammar: ClassVar[bool] = False  # its models often get a call wrong unless a grammar holds them
    has_text_after_calls: ClassVar[bool] = False  # its template puts a turn's text there

    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        self._template = template
        self.markers = [each for each in (self.opening, self.closing, *self.inner) if each]
        self.tokens = {each: controls[each] for each in self.markers if each in controls}
        self._any_marker = re.compile("|".join(f"{MARK}?{re.escape(each)}" for each in self.markers))

    def marked(self, marker: str) -> str:
        return MARK + marker if marker in self.tokens else marker

    def without_markers(self, text: str, in_their_place: str = "") -> str:
        return self._any_marker.sub(in_their_place, text)

    def trimmed(self, text: str) -> str:
        """Without the white space and the stray markers at either end."""
        while True:
            before = text = text.strip()
            for marker in map(self.marked, self.markers):
                text = text.removeprefix(marker).removesuffix(marker)
            if text == before:
                return text

    def headers(self, names: list[str]) -> list[str]:
        """For each tool, plain text that opens a call of it and is part of the call, if the family has such."""
        return []

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        """The calls that `text` starts with. It follows an opening, and reaches to an ending unless it is final.

        Final text is all that the call will get, so what it lacks at its end is a slip. ValueError means no call.
        """
        body = self.trimmed(text)
        try:
            return ParsedCalls(json_calls(body))
        except ValueError:
            if not is_final:
                raise
        if not body.endswith("}"):
            raise ValueError(body)
        return ParsedCalls(json_calls(body + "}"))

    def up_to_cursor(self, text: str) -> str:
        """An unfinished call, made readable: with a cursor after the last of its text that is surely a value's own."""
        return text + CURSOR

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """A Lark expression for one call of this tool."""

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        """For all the calls of a turn."""
        return f"({call} {GAP}){'+' if is_parallel else ''}"

    def spelled_rules(self, rules: Rules, tools: list[Tool], call: str, is_parallel: bool) -> list[str]:
        """For text, and then calls that are opened in plain tokens."""
        return []

    def literal(self, text: str) -> str:
        """Our own text as a Lark expression, with its markers as tokens."""
        parts = re.split(f"({'|'.join(map(re.escape, self.tokens)) or '(?!)'})", text)
        return " ".join(f"<[{self.tokens[x]}]>" if x in self.tokens else json.dumps(x) for x in parts if x) or '""'

    def text_until(self, rules: Rules, closing: str, text: str = ANY_TEXT) -> str:
        if closing in self.tokens:
            return f"{text} {self.literal(closing)}"
        return rules.add(f"{text} {json.dumps(closing)}", "[lazy]")

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Make up for what the family's template lacks or demands."""
        return turns


class MessageSyntax(ToolSyntax):
    """For a format whose reasoning, answer and calls are all messages, so that a grammar is for the whole turn.

    `parse` is given the recipient in a call's header, and on the next line the message's text.
    """

    @abstractmethod
    def turn_rule(self, calls: str | None, answer: str | None) -> str:
        """Free reasoning, and then one of the two."""

    def continued_rule(self, calls: str | None) -> str:
        """For a turn that the prompt has begun, as far as some of its answer's text."""
        return ANY_TEXT
