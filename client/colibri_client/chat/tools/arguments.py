"""What a tool's schema says of its arguments. Schemas come from clients, so any part may be malformed."""

import itertools
import json
import re
from contextlib import suppress
from typing import Any

from colibri_client.chat.tools.literals import CURSOR, literal
from colibri_client.chat.tools.syntax import BareText
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.matcher import GrammarError
from colibri_client.grammar.schemas import COMBINATORS, listed, target_of

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_STEPS, _MAX_DEPTH = 20_000, 100  # combinators multiply
_LEFT_OUT = "x-left-out"  # our note on a branch of oneOf: the properties that would make another branch match too
_MAY_BECOME_LITERAL = re.compile(r"\s*+(?:[\[{]|[\w.+-]*+\s*+\Z)")
_NOT_ITS_OWN = {"$ref", "$defs", "definitions", "$id", "$schema", "enum", "const", "title", "description", *COMBINATORS}


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _named(schema: Schema) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _required(schema: Schema) -> list[str]:
    return [name for name in listed(schema.get("required")) if isinstance(name, str)]


def _both(first: Schema, second: Schema) -> Schema | None:
    """The branch that meets both, unless no value can."""
    both = first | second
    types = {each["type"] for each in (first, second) if "type" in each}
    if types == {"integer", "number"}:
        both["type"] = "integer"
    elif len(types) > 1 or first.get("const", both.get("const")) != both.get("const"):
        return None
    for keyword in [each for each in first if each in second and each != "type" and first[each] != second[each]]:
        if keyword == "properties":
            ours = _named(first)
            theirs = _named(second)
            shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            both[keyword] = ours | theirs | shared
        elif keyword in ("required", _LEFT_OUT, "allOf"):
            both[keyword] = listed(first[keyword]) + listed(second[keyword])
    # Any other keyword that they disagree on, such as two minimums, is left for llguidance to combine.
    merged = ("type", "properties", "required", _LEFT_OUT, "allOf")
    if replaced := {key: value for key, value in first.items() if key not in merged and both[key] != value}:
        both["allOf"] = [*both.get("allOf", []), replaced]
    return both


def _exclusive(branches: list[Schema]) -> list[Schema]:
    required = {name for each in branches for name in _required(each)}
    others = [sorted(required - {*_required(each), *_named(each)}) for each in branches]
    return [each | {_LEFT_OUT: names} if names else each for each, names in zip(branches, others, strict=True)]


class _Expansion:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def _own(self, schema: Schema) -> list[Schema]:
        own = {key: value for key, value in schema.items() if key not in _NOT_ITS_OWN}
        if choices := [schema["const"]] if "const" in schema else listed(schema.get("enum")):
            return [{"type": _type_of(choice), "const": choice} for choice in choices]
        types = [kind for kind in listed(own.pop("type", None)) if isinstance(kind, str)]
        return [own | {"type": kind} for kind in types] or [own]

    def branches(self, schema: object, followed: tuple[str, ...] = (), depth: int = 0) -> list[Schema]:
        if not isinstance(schema, dict):
            return [{}]
        self._count(1 if depth < _MAX_DEPTH else _MAX_STEPS)
        demands = [self.branches(each, followed, depth + 1) for each in listed(schema.get("allOf"))]
        if "$ref" in schema:
            reference = str(schema["$ref"])
            if reference in followed:
                return []  # it adds nothing to what is being expanded
            demands.append(self.branches(target_of(reference, self._root), (*followed, reference), depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if members := listed(schema.get(keyword)):
                options = [branch for each in members for branch in self.branches(each, followed, depth + 1)]
                demands.append(_exclusive(options) if keyword == "oneOf" else options)
        found = self._own(schema)
        for options in demands:
            self._count((len(found) - 1) * len(options))
            found = [both for pair in itertools.product(found, options) if (both := _both(*pair)) is not None]
        return found

    def _count(self, steps: int) -> None:
        self._steps += max(steps, 0)
        if self._steps > _MAX_STEPS:
            raise GrammarError("bad grammar: it has too many combinations of allOf, anyOf, oneOf and $ref")


def branches_of(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, through references and combinators. Each has one "type", or none if it doesn't say."""
    return _Expansion(root).branches(schema) or [{}]


def objects_of(schema: Schema) -> list[Schema]:
    """The forms that a tool's arguments may take."""
    return [each for each in branches_of(schema, schema) if each.get("type", "object") == "object"] or [{}]


def free_values_of(branch: Schema) -> object | None:
    """For an object that names no properties: the schema of its values, unless it may have none."""
    values = branch.get("additionalProperties", False if "properties" in branch else {})
    return None if properties_of(branch) or values is False else values


def properties_of(branch: Schema) -> list[tuple[str, object, bool]]:
    """Each one's name and schema, and whether it is required."""
    required = dict.fromkeys(_required(branch), branch.get("additionalProperties", {}))
    left_out = branch.get(_LEFT_OUT)
    named = _named(branch) | {name: value for name, value in required.items() if name not in _named(branch)}
    return [
        (name, value, name in required)
        for name, value in named.items()
        if name in required or (value is not False and name not in listed(left_out))
    ]


def parameter_names(schema: Schema) -> set[str] | None:
    """None if the tool takes any."""
    forms = objects_of(schema)
    if any(free_values_of(each) is not None for each in forms):
        return None
    return {name for each in forms for name in (*_named(each), *_required(each))}


def _typed(value: object, types: set[str]) -> object:
    if "number" in types:
        types = types | {"integer"}
    if isinstance(value, str) and (isinstance(value, BareText) or (types and "string" not in types)):
        with suppress(ValueError, RecursionError):
            parsed = literal(value)
            if isinstance(parsed, dict | list) and (not types or "string" in types):
                json.loads(value, strict=False)  # where text would do, what isn't JSON is text
            if not isinstance(parsed, str) and ("string" not in types or _type_of(parsed) in types):
                return parsed
    if types == {"string"} and isinstance(value, int | float):
        return json.dumps(value)
    return str(value) if isinstance(value, BareText) else value


def _fits(arguments: dict[str, Any], form: Schema, root: Schema) -> bool:
    """By the names, and by the constants that tell the forms apart."""
    for name in arguments.keys() & _named(form).keys():
        branches = branches_of(_named(form)[name], root)
        if all("const" in each for each in branches):
            value = _typed(arguments[name], {each["type"] for each in branches})
            if value not in [each["const"] for each in branches]:
                return False
    return arguments.keys() >= set(_required(form))


def _for_unnamed(form: Schema) -> list[object]:
    """The schemas that an unnamed argument may have. A client's patterns are not run: one could take for ever."""
    additional = form.get("additionalProperties")
    by_pattern = form.get("patternProperties")
    if not isinstance(by_pattern, dict) or not by_pattern:
        return [additional]
    return [*by_pattern.values(), additional] if isinstance(additional, dict) else list(by_pattern.values())


def _types_of(name: str, forms: list[Schema], root: Schema) -> set[str]:
    """Empty if any would do."""
    schemas = [_named(each)[name] for each in forms if name in _named(each)]
    schemas = schemas or [schema for each in forms for schema in _for_unnamed(each)]
    branches = [branch for each in schemas for branch in branches_of(each, root)]
    return {each["type"] for each in branches} if all("type" in each for each in branches) else set()


def _types_of_all(arguments: dict[str, Any], schema: Schema) -> dict[str, set[str]]:
    types: dict[str, set[str]] = {}
    with suppress(GrammarError):  # a schema that is too involved says nothing
        forms = objects_of(schema)
        fitting = [each for each in forms if _fits(arguments, each, schema)]
        for name in arguments:
            types[name] = _types_of(name, fitting, schema) or _types_of(name, forms, schema)
    return types


def typed(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    types = _types_of_all(arguments, schema)
    return {name: _typed(value, types.get(name, set())) for name, value in arguments.items()}


def stays_text(name: str, arguments: dict[str, Any], schema: Schema) -> bool:
    """Whether an argument that is text so far will be a string, however it goes on."""
    if not _MAY_BECOME_LITERAL.match(arguments[name].removesuffix(CURSOR)):
        return True
    return _types_of_all(arguments, schema).get(name) == {"string"}
