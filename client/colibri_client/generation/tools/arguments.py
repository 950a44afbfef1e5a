"""What a tool's schema says of its arguments' types. Schemas come from clients, so any part may be malformed."""

import json
from contextlib import suppress
from typing import Any

from colibri_client.generation.messages import Schema
from colibri_client.generation.tools.syntax import Text, decode_json

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_DEFINITIONS = ("$defs", "definitions")
_AS_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def types_of(schema: object) -> set[str]:
    """Empty if it doesn't say."""
    if not isinstance(schema, dict):
        return set()
    if "type" in schema:
        return {each for each in _listed(schema["type"]) if isinstance(each, str)}
    if "enum" in schema or "const" in schema:
        return set(map(_type_of, _listed(schema.get("enum")) or [schema.get("const")]))
    options = [types_of(each) for key in ("anyOf", "oneOf") for each in _listed(schema.get(key))]
    return set[str]().union(*options) if all(options) else set()


def properties_of(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each one's name, a schema that stands alone, and whether it is required."""
    shared = {key: schema[key] for key in _DEFINITIONS if isinstance(schema.get(key), dict)}
    targets = {f"#/{key}/{name}": each for key, group in shared.items() for name, each in group.items()}
    found, properties = [], schema.get("properties")
    for name, value in properties.items() if isinstance(properties, dict) else ():
        own = value if isinstance(value, dict) else {}
        # Only what can't lead back to itself is written out.
        if isinstance(target := targets.get(str(own.get("$ref"))), dict) and "$ref" not in json.dumps(target):
            own = target
        found.append((name, own | shared, name in _listed(schema.get("required"))))
    return found


def _typed(value: object, types: set[str]) -> object:
    if "number" in types:
        types = types | {"integer"}
    if isinstance(value, str) and (isinstance(value, Text) or (types and "string" not in types)):
        with suppress(ValueError):
            parsed = decode_json(_AS_IN_PYTHON.get(value, value))
            if not isinstance(parsed, str) and ("string" not in types or _type_of(parsed) in types):
                return parsed
    if types == {"string"} and isinstance(value, int | float):
        return json.dumps(value)
    return str(value) if isinstance(value, Text) else value


def typed(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    types = {name: types_of(value) for name, value, _ in properties_of(schema)}
    return {name: _typed(value, types.get(name, set())) for name, value in arguments.items()}
