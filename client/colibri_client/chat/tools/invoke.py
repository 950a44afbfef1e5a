"""Families that write a block of calls, each an `invoke` tag with a `parameter` tag for each argument."""

import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from colibri_client.chat.messages import Call, Tool
from colibri_client.chat.tokenizer import DSML
from colibri_client.chat.tools.arguments import objects_of
from colibri_client.chat.tools.bare_values import arguments_of, value_rules
from colibri_client.chat.tools.literals import CURSOR
from colibri_client.chat.tools.syntax import (
    ANY_TEXT,
    GAP,
    BareText,
    ParsedCalls,
    Rules,
    Schemas,
    ToolSyntax,
    Turn,
    before_tags,
)
from colibri_client.grammar.json_types import Schema

_NAME = r"""name=["']?(?P<name>[^"'<>\n]*)["']?"""


class _Invoke(ToolSyntax):
    """Calls are taken one at a time."""

    prefix: ClassVar[str] = ""  # of each tag's name
    marks_strings: ClassVar[bool] = False

    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        super().__init__(template, controls)
        self._value_end = f"</{self.prefix}parameter>"
        self._call_end = f"</{self.prefix}invoke>"
        self._invoke = re.compile(rf"(?:\s|{re.escape(self.marked(self.opening))})*<{self.prefix}invoke {_NAME}>")
        self._parameter = re.compile(rf'\s*<{self.prefix}parameter {_NAME}(?: string="(?P<is_string>true|false)")?>')
        # A value may quote its own closing tag. Only one that another of our tags follows ends it.
        self._value_ends = re.compile(rf"{self._value_end}(?=\s*(?:<{self.prefix}parameter name=|{self._call_end}))")

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        closing = self.marked(self.closing)
        if text.lstrip().startswith(closing):
            return ParsedCalls([], text.lstrip().removeprefix(closing))
        invoke = self._invoke.match(text)
        if not invoke:
            raise ValueError(text)
        if is_final and (whole := text.rstrip().removesuffix(closing).rstrip()).endswith(self._value_end):
            text = whole + self._call_end  # which the model has left out
        arguments = {}
        position = invoke.end()
        while parameter := self._parameter.match(text, position):
            end = self._value_ends.search(text, parameter.end())
            if not end:
                raise ValueError(text)
            value = text[parameter.end() : end.start()]
            arguments[parameter["name"]] = value if parameter["is_string"] == "true" else BareText(value)
            position = end.end()
        rest = text[position:].lstrip()
        if not rest.startswith(self._call_end):
            raise ValueError(text)
        return ParsedCalls([Call(invoke["name"], arguments)], rest.removeprefix(self._call_end), is_last=False)

    def up_to_cursor(self, text: str) -> str:
        last = self._parameter.match(text, max(text.rfind(f"<{self.prefix}parameter name="), 0))
        if not last:
            return text
        tags = [self._value_end, self.marked(self.closing)]
        return f"{before_tags(text, last.end(), tags)}{CURSOR}{self._value_end}{self._call_end}"

    @abstractmethod
    def _value_rules(self, rules: Rules, string: str | None, other: str | None) -> list[str]:
        """From a parameter's name to the end of its closing tag."""

    def _arguments_rule(self, rules: Rules, tool: Tool, form: Schema) -> str:
        opening = self.literal(f'<{self.prefix}parameter name="')
        parts = []
        for name, schema, times in arguments_of(form):
            value = rules.any_of(self._value_rules(rules, *value_rules(rules, tool, schema, self.marks_strings)))
            parts.append(f'({opening} {name} {value} "\\n"){times}')
        return " ".join(parts) or '""'

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        arguments = rules.any_of([self._arguments_rule(rules, tool, each) for each in objects_of(tool.parameters)])
        opening = self.literal(f'<{self.prefix}invoke name="{tool.name}">\n')
        return f'{opening} "\\n"? {arguments} {self.literal(self._call_end)} "\\n"'

    def _after_opening(self, call: str, is_parallel: bool) -> str:
        return f'"\\n" {call}{"+" if is_parallel else ""} {self.literal(self.closing)}'

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return f"{self.literal(self.opening)} {self._after_opening(call, is_parallel)} {GAP}"


class MiniMax(_Invoke):
    opening, closing = "<minimax:tool_call>", "</minimax:tool_call>"
    other_endings = ("</invoke>",)

    def _value_rules(self, rules: Rules, string: str | None, other: str | None) -> list[str]:
        options = [self.text_until(rules, self._value_end, string)] if string else []
        options += [f"{other} {json.dumps(self._value_end)}"] if other else []
        return [f'"\\">" {each}' for each in options]


class Dsml(_Invoke):
    """DeepSeek V3.2. Each tag is plain text around one control token, and says whether its value is a string."""

    prefix = DSML
    marks_strings = True
    opening, closing = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
    other_endings = (f"</{DSML}invoke>",)

    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        super().__init__(template, controls)
        self._token = f"<[{controls[DSML]}]>" if DSML in controls else json.dumps(DSML)

    def literal(self, text: str) -> str:
        return f" {self._token} ".join(map(json.dumps, text.split(DSML)))

    def _text_until_tag(self, rules: Rules, text: str, tag: str) -> str:
        """Free text would swallow the characters before the token, so they are part of its lexeme."""
        before, after = map(json.dumps, tag.split(DSML))
        return f"{rules.lexeme(f'{text} {before}')} {self._token} {after}"

    def _value_rules(self, rules: Rules, string: str | None, other: str | None) -> list[str]:
        as_string, as_other = (json.dumps(f'" string="{word}">') for word in ("true", "false"))
        options = [f"{as_string} {self._text_until_tag(rules, string, self._value_end)}"] if string else []
        return options + ([f"{as_other} {other} {self.literal(self._value_end)}"] if other else [])

    def spelled_rules(self, rules: Rules, tools: list[Tool], call: str, is_parallel: bool) -> list[str]:
        return [f"{self._text_until_tag(rules, ANY_TEXT, self.opening)} {self._after_opening(call, is_parallel)}"]


class DsmlV4(Dsml):
    """DeepSeek V4 has another name for the block."""

    opening, closing = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows no ids, so only their order tells which result answers which call."""
        adapted: list[Turn] = []
        places: dict[str, int] = {}
        for is_assistant, group in itertools.groupby(turns, lambda turn: turn["role"] == "assistant"):
            run = list(group)
            if is_assistant:
                calls = [call for turn in run for call in turn.get("tool_calls", [])]
                places = {call["id"]: place for place, call in enumerate(calls)}
            results = [turn for turn in run if turn["role"] == "tool"]
            results.sort(key=lambda turn: places.get(turn.get("tool_call_id", ""), len(places)))
            adapted += [results.pop(0) if turn["role"] == "tool" else turn for turn in run]
        return adapted
