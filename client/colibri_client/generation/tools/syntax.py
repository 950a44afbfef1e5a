"""What every family's way of spelling a call has in common."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from colibri_client.generation.grammars import check_size
from colibri_client.generation.messages import Call, Schema, Tool

# In an answer's text this goes before a marker that came as its own token. A marker that is spelled out stays text.
MARK = "\ufdd2"
ANY_TEXT = "/(?s:.*)/"

Turn = dict[str, Any]  # a message, as a chat template takes it


class Text(str):
    """An argument that came with no quotes, so that only the schema can tell its type."""


class Taken(NamedTuple):
    call: Call | None
    rest: str
    is_last: bool = True  # before the answer's text goes on


def _finite(number: str) -> float:
    if not math.isfinite(float(number)):
        raise ValueError(number)
    return float(number)


# Models put bare line breaks in strings.
JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


def decode_json(text: str) -> Any:
    return JSON.decode(text.replace(MARK, "").strip())


def call_from(value: object) -> Call:
    match value:
        case {"name": str(name), **rest} if name:
            arguments = rest.get("arguments", rest.get("parameters")) or {}
            if isinstance(arguments := decode_json(arguments) if isinstance(arguments, str) else arguments, dict):
                return Call(name, arguments)
    raise ValueError(value)


class Rules:
    """A Lark grammar in the making."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._characters = 0

    def add(self, expression: str, attribute: str = "") -> str:
        self._characters += len(expression)
        check_size(self._characters)
        self.lines.append(f"{(name := f'part_{len(self.lines)}')}{attribute}: {expression}")
        return name


class Syntax(ABC):
    opening: ClassVar[str]
    closing: ClassVar[str] = ""
    inner: ClassVar[tuple[str, ...]] = ()  # other markers, which may be tokens of their own
    spelled_openings: ClassVar[tuple[str, ...]] = ()  # that models write in plain tokens
    is_unreliable: ClassVar[bool] = False  # its models often get a call wrong unless a grammar holds them
    around: ClassVar[tuple[str, str, str]] = ("", "", "")  # before, between and after the calls of one turn

    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        self._template = template
        self.tokens = {each: controls[each] for each in (self.opening, self.closing, *self.inner) if each in controls}

    def marked(self, marker: str) -> str:
        return MARK + marker if marker in self.tokens else marker

    def pattern(self, source: str) -> re.Pattern[str]:
        """Each {} stands for the next of the inner markers."""
        return re.compile(source.format(*(re.escape(self.marked(each)) for each in self.inner)), re.DOTALL)

    def take(self, text: str) -> Taken | None:
        """From what follows an opening. None until it holds a whole call."""
        if not text.endswith(closing := self.marked(self.closing), 0, end := text.rfind(closing) + len(closing)):
            return None
        return Taken(self.read(text[: end - len(closing)]), text[end:])

    def read(self, body: str) -> Call:
        """Raises ValueError if it is no call."""
        return call_from(decode_json(body))

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        """A Lark expression for one call of this tool."""

    def literal(self, text: str) -> str:
        """Our own text as a Lark expression, with its markers as tokens."""
        parts = re.split(f"({'|'.join(map(re.escape, self.tokens)) or '(?!)'})", text)
        return " ".join(f"<[{self.tokens[x]}]>" if x in self.tokens else json.dumps(x) for x in parts if x) or '""'

    def text_until(self, rules: Rules, closing: str) -> str:
        if closing in self.tokens:
            return f"{ANY_TEXT} {self.literal(closing)}"
        return rules.add(f"{ANY_TEXT} {json.dumps(closing)}", "[lazy]")

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Make up for what the family's template lacks or demands."""
        return turns
