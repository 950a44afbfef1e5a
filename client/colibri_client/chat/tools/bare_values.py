"""Grammars for the families that write a string as it is, without JSON's quotes and escapes."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.arguments import branches_of, free_values_of, properties_of
from colibri_client.chat.tools.syntax import ANY_TEXT, Rules
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.matcher import GrammarError, compiling, problem_with
from colibri_client.grammar.schemas import json_value, standing_alone
from colibri_client.grammar.string_formats import FORMATS

ANY_NAME = r"/[\w.-]+/"
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class or a character


class Argument(NamedTuple):
    name: str  # as a Lark expression
    schema: object
    times: str  # "", "?" or "*"


def arguments_of(form: Schema) -> list[Argument]:
    values = free_values_of(form)
    if values is not None:
        return [Argument(ANY_NAME, values, "*")]
    return [
        Argument(json.dumps(name), value, "" if is_required else "?")
        for name, value, is_required in properties_of(form)
    ]


def _searching(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, and a lexeme must match whole. None if it has an anchor in its midst."""
    from llguidance import regex_to_lark

    alternatives = [list[str]()]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    whole = []
    for written in alternatives:
        parts = written[1:] if written[:1] == ["^"] else ["(?s:.*)", *written]
        parts = parts[:-1] if parts[-1:] == ["$"] else [*parts, "(?s:.*)"]
        if "^" in parts or "$" in parts:
            return None
        whole.append("".join(parts))
    return f"/(?:{regex_to_lark('|'.join(whole), 'dw')})/"


def _demands(schema: Schema) -> Iterator[tuple[str, str | None]]:
    """Its keywords about strings, each with a regular expression if there is one."""
    if schema.keys() & {"minLength", "maxLength"}:
        longest = int(schema["maxLength"]) if "maxLength" in schema else ""
        yield "length", f"/(?s:.{{{int(schema.get('minLength', 0))},{longest}}})/"
    if "pattern" in schema:
        yield f"pattern {schema['pattern']!r:.100}", _searching(schema["pattern"])
    if "format" in schema:
        yield "format", _searching(f"^({FORMATS[schema['format']]})$")


def _compiles(lexeme: str) -> bool:
    return not compiling(lambda: problem_with(f"start: {lexeme}"))


def _string(branch: Schema, tool: Tool) -> str:
    if "const" in branch:
        return json.dumps(branch["const"])
    lexemes = []
    for schema in (branch, *branch.get("allOf", [])):
        for demand, lexeme in _demands(schema):
            if lexeme and _compiles(lexeme):
                lexemes.append(lexeme)
            elif tool.is_strict:
                raise GrammarError(
                    f"the tool {tool.name!r:.100}: bad grammar: a string's {demand} can't be enforced in this model's "
                    "syntax. Remove it, or don't ask for strict"
                )
    return f"({' & '.join(lexemes)})" if lexemes else ANY_TEXT


def string_rule(rules: Rules, tool: Tool, branches: list[Schema]) -> str | None:
    """A lexeme for the strings among these branches, if there are any. It is ANY_TEXT if all text will do."""
    strings = [_string(each, tool) for each in branches if each.get("type", "string") == "string"]
    if not strings:
        return None
    return ANY_TEXT if ANY_TEXT in strings else rules.lexeme(" | ".join(strings))


def value_rules(rules: Rules, tool: Tool, schema: object, marks_strings: bool = False) -> tuple[str | None, str | None]:
    """Expressions for an argument as a string, and as any other type. Either is None if it can't be that.

    Any text covers the other types too, unless the syntax marks which values are strings.
    """
    branches = branches_of(schema, tool.parameters)
    string = string_rule(rules, tool, branches)
    others = [each for each in branches if each.get("type") != "string"]
    if (string == ANY_TEXT and not marks_strings) or not others:
        return string, None
    options = [json_value(standing_alone({"anyOf": others}, tool.parameters), tool.is_strict)]
    return string, rules.any_of(options + python_spellings(others))


def python_spellings(branches: list[Schema]) -> list[str]:
    """Some templates print a boolean or a null as Python does, so their models do too."""
    values: list[object] = []
    for each in branches:
        if each.get("type") == "null":
            values.append(None)
        elif each.get("type") == "boolean":
            values += [each["const"]] if "const" in each else [True, False]
    return [f'"{value}"' for value in values]
