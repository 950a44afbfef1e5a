"""GLM writes a function's name, and then each argument's name and value between markers of their own."""

import re
from collections.abc import Mapping

from colibri_client.chat.messages import Call, Tool
from colibri_client.chat.tools.arguments import objects_of
from colibri_client.chat.tools.bare_values import arguments_of, value_rules
from colibri_client.chat.tools.literals import CURSOR, literal
from colibri_client.chat.tools.syntax import GAP, BareText, ParsedCalls, Rules, Schemas, ToolSyntax, before_tags
from colibri_client.grammar.json_types import Schema


class Glm(ToolSyntax):
    opening, closing = "<tool_call>", "</tool_call>"
    inner = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        super().__init__(template, controls)
        self._key, self._key_end, value, self._value_end = map(self.marked, self.inner)
        key, key_end, value, value_end = map(re.escape, (self._key, self._key_end, value, self._value_end))
        # Either of the two markers before a value may be missing or doubled.
        self._value_start = re.compile(rf"(?:{key_end}\s*)*(?:{value})+|(?:{key_end})+\n?")
        # A value ends at its own marker, or else where the next argument opens.
        following = rf"(?:\s|{self._any_marker.pattern})*?(?:\Z|{key}|[\w.-]+{key_end})"
        self._value_ends = re.compile(rf"{value_end}(?={following})|\n?(?={key}[^<]*{key_end})")
        self._gap = "" if "</arg_key><arg_value>" in template else GAP  # GLM-4.5 and 4.6 break lines

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        if self.trimmed(text).startswith("{"):  # as Qwen3 would write it
            return super().parse(text, schemas, is_final)
        is_closed = text.rstrip().endswith(closing := self.marked(self.closing))
        if not is_closed and not is_final and not text.rstrip().endswith(self._value_end):
            raise ValueError(text)
        labels, values = self._split(text.rstrip().removesuffix(closing), schemas, may_end_open=is_closed and is_final)
        if not values:
            return ParsedCalls([self._without_markup(labels[0], schemas, is_closed)])
        name, first_key = self._name_and_key(labels[0], schemas)
        keys = [self.without_markers(each).strip() for each in (first_key, *labels[1:])]
        if keys.pop() or not all(keys):
            raise ValueError(text)
        return ParsedCalls([Call(name, dict(zip(keys, values, strict=True)))])

    def up_to_cursor(self, text: str) -> str:
        before, marker, _ = text.rpartition(self.marked("<arg_value>"))
        if not marker:
            return super().up_to_cursor(text)
        tags = list(map(self.marked, self.markers))
        return f"{before_tags(text, len(before + marker), tags)}{CURSOR}{self._value_end}"

    def _split(self, body: str, schemas: Schemas, may_end_open: bool) -> tuple[list[str], list[BareText]]:
        """The values, and the text before, between and after them."""
        labels = list[str]()
        values = list[BareText]()
        position = searched = 0
        while start := self._value_start.search(body, searched):
            searched = start.end()
            label, _, key = body[position : start.start()].partition(self._key)
            label = self.without_markers(label).strip()
            key = self.without_markers(key).strip()
            if not key and (not label or (not values and label in schemas)):
                continue  # no argument's name comes before it, so it is stray
            if end := self._value_ends.search(body, start.end()):
                value = body[start.end() : end.start()]
                searched = end.end()
            elif may_end_open and self._value_end not in body[start.end() :]:
                value = body[start.end() :].removesuffix("\n")
                searched = len(body)
                value = value.removesuffix(self._key_end)  # written in place of the value's own marker
            else:
                raise ValueError(body)
            labels.append(body[position : start.start()])
            values.append(BareText(value))
            position = searched
        return [*labels, body[position:]], values

    def _name_and_key(self, label: str, schemas: Schemas) -> tuple[str, str]:
        name, marker, key = self.trimmed(label).partition(self._key)
        if marker:
            return name, key
        words = self.without_markers(label, " ").split(maxsplit=1)
        if len(words) == 2:
            return words[0], words[1]
        names = [each for each in schemas if words[0].startswith(each)]
        if not names:
            raise ValueError(label)
        return (name := max(names, key=len)), words[0].removeprefix(name)

    def _without_markup(self, body: str, schemas: Schemas, is_closed: bool) -> Call:
        """A name alone, or with its arguments in JSON."""
        head, brace, rest = self.trimmed(body).partition("{")
        name = self.without_markers(head).strip().removesuffix("()")
        if name not in schemas and (not is_closed or name != head.strip()):
            raise ValueError(body)
        return Call(name, literal(brace + rest) if brace else {})

    def _arguments_rule(self, rules: Rules, tool: Tool, form: Schema) -> str:
        key, key_end, value, value_end = map(self.literal, self.inner)
        parts = []
        for name, schema, times in arguments_of(form):
            string, other = value_rules(rules, tool, schema)
            options = [self.text_until(rules, "</arg_value>", string)] if string else []
            options += [f"{other} {value_end}"] if other else []
            parts.append(f"({key} {name} {key_end} {self._gap} {value} {rules.any_of(options)} {self._gap}){times}")
        return " ".join(parts) or '""'

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        arguments = rules.any_of([self._arguments_rule(rules, tool, each) for each in objects_of(tool.parameters)])
        return f"{self.literal(self.opening + tool.name)} {self._gap} {arguments} {self.literal(self.closing)}"
