"""Families that write each argument between markers, with strings as they are."""

import json
import re
from collections.abc import Iterator

from colibri_client.generation.grammars import json_value
from colibri_client.generation.messages import Call, Schema, Tool
from colibri_client.generation.tools.arguments import branches_of, free_values_of, properties_of, standing_alone
from colibri_client.generation.tools.syntax import MARK, Rules, Syntax, Text, call_from, decode_json

_GEMMA_DEPTH = 5  # values nested deeper are free, since a schema may refer to itself
_ANY_NAME = r"/[\w.-]+/"


class _Tagged(Syntax):
    def _values(self, rules: Rules, tool: Tool, schema: Schema, closing: str) -> Iterator[tuple[str, str, str]]:
        """For each argument, expressions for: its name, its value with the closing, and how often it may come."""
        arguments = [
            (json.dumps(name), value, "" if is_required else "?") for name, value, is_required in properties_of(schema)
        ]
        if (values := free_values_of(schema)) is not None:
            arguments.append((_ANY_NAME, values, "*"))
        for name, value, times in arguments:
            branches = branches_of(value, schema)
            strings = [each for each in branches if each.get("type", "string") == "string"]
            if any("const" not in each for each in strings):
                rule = self.text_until(rules, closing)
            else:
                options = [json.dumps(each["const"]) for each in strings]
                if others := [each for each in branches if each["type"] != "string"]:
                    options.append(json_value(standing_alone({"anyOf": others}, schema), tool.is_strict))
                rule = f"{rules.add(' | '.join(options))} {self.literal(closing)}"
            yield name, rule, times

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
            f"({start} {name} {middle} {value} {self.literal(gap)}){times}"
            for name, value, times in self._values(rules, tool, schema, "</arg_value>")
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
            f'("<parameter=" {name} ">\\n" {value}){times}'
            for name, value, times in self._values(rules, tool, schema, "\n</parameter>\n")
        )
        start, end = f"{self.opening}\n<function={tool.name}>\n", f"</function>\n{self.closing}"
        return f"{self.literal(start)} {arguments} {self.literal(end)}"


class Gemma(Syntax):
    """Like JSON, but names are bare, and strings lie between two markers."""

    opening, closing, inner = "<|tool_call>", "<tool_call|>", ('<|"|>',)

    def read(self, body: str) -> Call:
        head, brace, rest = body.partition("{")
        parts = (brace + rest).split(self.marked(self.inner[0]))
        parts[1::2] = [json.dumps(string.replace(MARK, "")) for string in parts[1::2]]
        for index in range(0, len(parts), 2):
            quoted = re.sub(r"([{,])\s*([^\s{}\[\],:\"]+(?: +[^\s{}\[\],:\"]+)*)\s*:", r'\1"\2":', parts[index])
            parts[index] = re.sub(r"(?<=[:,\[])None\b", "null", quoted)
        return call_from({"name": head.strip().removeprefix("call:"), "arguments": decode_json("".join(parts))})

    def _value(self, rules: Rules, tool: Tool, schema: object, depth: int) -> str:
        branches = branches_of(schema if depth < _GEMMA_DEPTH else {}, tool.parameters)
        return rules.add(" | ".join(self._branch(rules, tool, each, depth + 1) for each in branches))

    def _branch(self, rules: Rules, tool: Tool, schema: Schema, depth: int) -> str:
        kind, quote = schema.get("type"), self.inner[0]
        if kind == "string" and "const" in schema:
            return f"{self.literal(quote)} {json.dumps(schema['const'])} {self.literal(quote)}"
        if kind == "string":
            return f"{self.literal(quote)} {self.text_until(rules, quote)}"
        if kind in ("integer", "number", "boolean", "null"):
            return json_value(schema, tool.is_strict)
        if kind == "array":
            item = self._value(rules, tool, schema.get("items"), depth)
            return f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"'
        if kind == "object":
            return self._object(rules, tool, schema, depth)
        string = f"{self.literal(quote)} {self.text_until(rules, quote)}"
        value, scalar = f"part_{len(rules.lines)}", json_value({"type": ["number", "boolean", "null"]})
        pair = f'{_ANY_NAME} ":" {value}'
        return rules.add(f'{string} | {scalar} | "[" ({value} ("," {value})*)? "]" | "{{" ({pair} ("," {pair})*)? "}}"')

    def _object(self, rules: Rules, tool: Tool, schema: Schema, depth: int = 0) -> str:
        if (values := free_values_of(schema)) is not None:
            pair = rules.add(f'{_ANY_NAME} ":" {self._value(rules, tool, values, depth)}')
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = later = '""'  # the arguments from here on: as the first ones, and after a comma
        for name, value, is_required in sorted(properties_of(schema), key=lambda each: each[0], reverse=True):
            pair = rules.add(f"{json.dumps(name + ':')} {self._value(rules, tool, value, depth)}")
            first = rules.add(f"{pair} {later}" if is_required else f"{pair} {later} | {first}")
            later = rules.add(f'("," {pair}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        start = self.literal(f"{self.opening}call:{tool.name}")
        return f"{start} {self._object(rules, tool, schema)} {self.literal(self.closing)}"
