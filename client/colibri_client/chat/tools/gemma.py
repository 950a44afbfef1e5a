"""Gemma 4 writes its arguments like JSON, but names are bare, and strings lie between two markers."""

import json
import re

from colibri_client.chat.messages import Call, Tool
from colibri_client.chat.tools.arguments import branches_of, free_values_of, objects_of, properties_of
from colibri_client.chat.tools.bare_values import ANY_NAME, python_spellings, string_rule
from colibri_client.chat.tools.literals import first_literal
from colibri_client.chat.tools.syntax import ANY_TEXT, ParsedCalls, Rules, Schemas, ToolSyntax
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.schemas import json_value, standing_alone

_QUOTE = '<|"|>'
_MAX_DEPTH = 5  # values nested deeper are free, since a schema may refer to itself
_SCALARS = ("integer", "number", "boolean", "null")


class Gemma(ToolSyntax):
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    inner = (_QUOTE,)
    has_text_after_calls = True

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        body = self.trimmed(text)
        if body.startswith("{"):  # all of it in JSON
            return super().parse(text, schemas, is_final)
        head = re.split(r"[{(]", body, maxsplit=1)[0]
        name = self.without_markers(head).strip().removeprefix("call:")
        rest = body[len(head) :]
        if not rest and name not in schemas:
            raise ValueError(text)
        if rest.startswith("(") and rest.endswith(")"):  # as in Python
            rest = rest[1:-1] if rest[1:].startswith("{") else f"{{{rest[1:-1]}}}"
        arguments, after = first_literal(rest or "{}", self.marked(_QUOTE))
        if not isinstance(arguments, dict) or self.without_markers(after).strip(" \n}"):
            raise ValueError(text)
        return ParsedCalls([Call(name, arguments)])

    def _string(self, rules: Rules, text: str) -> str:
        return f"{self.literal(_QUOTE)} {self.text_until(rules, _QUOTE, text)}"

    def _any_value(self, rules: Rules) -> str:
        scalars = f'{json_value({"type": ["number", "boolean", "null"]})} | "None"'
        string = self._string(rules, ANY_TEXT)

        def rule(value: str) -> str:
            pair = f'{ANY_NAME} ":" {value}'
            return f'{string} | {scalars} | "[" ({value} ("," {value})*)? "]" | "{{" ({pair} ("," {pair})*)? "}}"'

        return rules.recursive(rule)

    def _value(self, rules: Rules, tool: Tool, schema: object, depth: int) -> str:
        def make() -> str:
            branches = branches_of(schema if depth < _MAX_DEPTH else {}, tool.parameters)
            return rules.any_of([self._branch(rules, tool, each, depth + 1) for each in branches])

        return rules.once(json.dumps([tool.name, depth, schema]), make)

    def _branch(self, rules: Rules, tool: Tool, branch: Schema, depth: int) -> str:
        kind = branch.get("type")
        if kind == "string":
            return self._string(rules, string_rule(rules, tool, [branch]) or ANY_TEXT)
        if kind in _SCALARS:
            value = json_value(standing_alone(branch, tool.parameters), tool.is_strict)
            return rules.any_of([value, *python_spellings([branch])])
        if kind == "array":
            return self._array(rules, tool, branch, depth)
        if kind == "object" or (kind is None and "properties" in branch):
            return self._object(rules, tool, branch, depth)
        return self._any_value(rules)

    def _array(self, rules: Rules, tool: Tool, branch: Schema, depth: int) -> str:
        fewest = int(branch.get("minItems", 0))
        most = branch.get("maxItems")
        if most == 0:
            return '"[]"'
        item = self._value(rules, tool, branch.get("items"), depth)
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _object(self, rules: Rules, tool: Tool, branch: Schema, depth: int = 0) -> str:
        values = free_values_of(branch)
        if values is not None:
            pair = rules.add(f'{ANY_NAME} ":" {self._value(rules, tool, values, depth)}')
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        in_order = sorted(properties_of(branch), key=lambda each: each[0].lower())  # as the template sorts them
        first = later = '""'  # the arguments from here on: as the first ones, and after a comma
        for name, value, is_required in reversed(in_order):
            pair = rules.add(f"{json.dumps(name + ':')} {self._value(rules, tool, value, depth)}")
            first = rules.add(f"{pair} {later}" if is_required else f"{pair} {later} | {first}")
            later = rules.add(f'("," {pair}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        arguments = rules.any_of([self._object(rules, tool, each) for each in objects_of(tool.parameters)])
        return f"{self.literal(f'{self.opening}call:{tool.name}')} {arguments} {self.literal(self.closing)}"
