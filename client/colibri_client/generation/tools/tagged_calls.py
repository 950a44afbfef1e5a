"""Families that write each argument between markers, with strings as they are."""

import json
import re
from collections.abc import Iterator

from colibri_client.generation.grammars import json_value
from colibri_client.generation.messages import Call, Schema, Tool
from colibri_client.generation.tools.arguments import properties_of, types_of
from colibri_client.generation.tools.syntax import MARK, Rules, Syntax, Text, call_from, decode_json


class _Tagged(Syntax):
    def _string(self, rules: Rules, schema: Schema, closing: str) -> str:
        choices = schema.get("enum", [schema["const"]] if "const" in schema else None)
        if choices and isinstance(choices, list):
            return f"({' | '.join(json.dumps(str(each)) for each in choices)}) {self.literal(closing)}"
        return self.text_until(rules, closing)

    def _values(self, rules: Rules, tool: Tool, schema: Schema, closing: str) -> Iterator[tuple[str, str, str]]:
        """For each argument: its name, an expression for its value and the closing, and "?" if it is optional."""
        for name, value, is_required in properties_of(schema):
            if types_of(value) - {"null"} == {"string"}:
                rule = self._string(rules, value, closing)
            else:
                rule = f"{json_value(value, tool.is_strict)} {self.literal(closing)}"
            yield name, rule, "" if is_required else "?"

    def _call(self, name: str, rest: str, argument: re.Pattern[str]) -> Call:
        arguments, position = {}, 0
        while found := argument.match(rest, position):
            arguments[found[1].strip()], position = Text(found[2].replace(MARK, "")), found.end()
        if rest[position:].strip() or not name:
            raise ValueError(rest)
        return Call(name, arguments)


class Glm(_Tagged):
    opening, closing = "<tool_call>", "</tool_call>"
    inner = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read(self, body: str) -> Call:
        name, key, rest = body.partition(self.marked(self.inner[0]))
        return self._call(name.strip(), key + rest, self.pattern(r"\s*{}(.*?){}\s*{}(.*?){}"))

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        gap = "\n" * ("</arg_key>\n" in self._template)  # GLM-4.5 and 4.6
        start, middle = self.literal("<arg_key>"), self.literal(f"</arg_key>{gap}<arg_value>")
        arguments = " ".join(
            f"({start} {json.dumps(name)} {middle} {value} {self.literal(gap)}){optional}"
            for name, value, optional in self._values(rules, tool, schema, "</arg_value>")
        )
        return f"{self.literal(self.opening + tool.name + gap)} {arguments} {self.literal(self.closing)}"


class QwenCoder(_Tagged):
    opening, closing, around = "<tool_call>", "</tool_call>", ("", "\n", "")

    def read(self, body: str) -> Call:
        if not (found := re.fullmatch(r"\s*<function=([^>]*)>(.*)</function>\s*", body, re.DOTALL)):
            raise ValueError(body)
        argument = self.pattern(r"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|$))")
        return self._call(found[1], found[2], argument)

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        arguments = " ".join(
            f'({json.dumps(f"<parameter={name}>")} "\\n" {value}){optional}'
            for name, value, optional in self._values(rules, tool, schema, "\n</parameter>\n")
        )
        start, end = f"{self.opening}\n<function={tool.name}>\n", f"</function>\n{self.closing}"
        return f"{self.literal(start)} {arguments} {self.literal(end)}"


class Gemma(_Tagged):
    """Like JSON, but names are bare, and strings lie between two markers."""

    opening, closing, inner = "<|tool_call>", "<tool_call|>", ('<|"|>',)

    def read(self, body: str) -> Call:
        head, brace, rest = body.partition("{")
        parts = (brace + rest).split(self.marked(self.inner[0]))
        parts[1::2] = [json.dumps(string.replace(MARK, "")) for string in parts[1::2]]
        for index in range(0, len(parts), 2):
            quoted = re.sub(r"([{,])\s*([^\s{}\[\],:\"]+)\s*:", r'\1"\2":', parts[index])
            parts[index] = re.sub(r"(?<=[:,\[])None\b", "null", quoted)
        return call_from({"name": head.strip().removeprefix("call:"), "arguments": decode_json("".join(parts))})

    def _value(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        kinds, quote = types_of(schema) - {"null"}, self.inner[0]
        if kinds == {"string"}:
            return f"{self.literal(quote)} {self._string(rules, schema, quote)}"
        if kinds and kinds <= {"integer", "number", "boolean"}:
            return json_value(schema, tool.is_strict)
        if kinds == {"array"} and isinstance(items := schema.get("items"), dict):
            item = rules.add(self._value(rules, tool, items))
            return f'"[" ({item} ("," {item})*)? "]"'
        if kinds == {"object"} and "properties" in schema:
            return self._object(rules, tool, schema)
        string = f"{self.literal(quote)} {self.text_until(rules, quote)}"
        value, scalar = f"part_{len(rules.lines)}", json_value({"type": ["number", "boolean", "null"]})
        pair = f'/[\\w.-]+/ ":" {value}'
        return rules.add(f'{string} | {scalar} | "[" ({value} ("," {value})*)? "]" | "{{" ({pair} ("," {pair})*)? "}}"')

    def _object(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        first = later = '""'  # the arguments from here on: as the first ones, and after a comma
        for name, value, is_required in sorted(properties_of(schema), key=lambda each: each[0], reverse=True):
            pair = rules.add(f"{json.dumps(name + ':')} {self._value(rules, tool, value)}")
            first = rules.add(f"{pair} {later}" if is_required else f"{pair} {later} | {first}")
            later = rules.add(f'("," {pair}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        start = self.literal(f"{self.opening}call:{tool.name}")
        return f"{start} {self._object(rules, tool, schema)} {self.literal(self.closing)}"
