"""What a tool's schema says of its arguments' types. Schemas come from clients, so any part may be malformed."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from colibri_client.generation.messages import Schema
from colibri_client.generation.tools.syntax import Text, decode_json

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_AS_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _target(reference: object, root: Schema) -> Schema:
    """Empty unless it points at a schema within `root`."""
    start, *keys = unquote(str(reference)).split("/")
    found: Any = root if start == "#" else {}
    for key in (key.replace("~1", "/").replace("~0", "~") for key in keys):
        members = dict(zip(map(str, range(len(found))), found, strict=True)) if isinstance(found, list) else found
        found = members.get(key) if isinstance(members, dict) else None
    return found if isinstance(found, dict) else {}


def _wrapped_reference(schema: Schema) -> Schema | None:
    """How older generators put a description beside a reference."""
    match schema.get("allOf"):
        case [{"$ref": _} as only] if schema.keys().isdisjoint({"properties", "required", "enum", "const"}):
            return dict(only)
    return None


def branches_of(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, each with one "type", or with none if it doesn't say."""
    found, followed, waiting = [], set[str](), [schema]
    while waiting:
        each = own if isinstance(own := waiting.pop(0), dict) else {}
        if "$ref" in each:
            waiting += [] if str(each["$ref"]) in followed else [_target(each["$ref"], root)]
            followed.add(str(each["$ref"]))
        elif wrapped := _wrapped_reference(each):
            waiting.append(wrapped)
        elif choices := [each["const"]] if "const" in each else _listed(each.get("enum")):
            found += [{"type": _type_of(choice), "const": choice} for choice in choices]
        elif "type" in each:
            found += [each | {"type": kind} for kind in _listed(each["type"]) if isinstance(kind, str)]
        elif options := _listed(each.get("anyOf")) + _listed(each.get("oneOf")):
            waiting += options
        else:
            found.append(each)
    return found or [{}]


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """With copies of whatever it refers to in `root`."""
    names, waiting, definitions = dict[str, str](), list[str](), {}

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if not isinstance(value, dict):
            return value
        copy = {key: copied(each) for key, each in value.items()}
        if isinstance(reference := value.get("$ref"), str):
            if reference not in names:
                names[reference] = str(len(names))
                waiting.append(reference)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    whole: Schema = copied(schema)
    while waiting:
        reference = waiting.pop()
        definitions[names[reference]] = copied(_target(reference, root))
    return whole | {"$defs": definitions}


def _resolved(schema: Schema) -> Schema:
    """A tool's whole schema may be a reference."""
    first, *others = branches_of(schema, schema)
    return schema if others or "properties" in schema else first


def free_values_of(schema: Schema) -> object | None:
    """For an object that names no properties: the schema of its values, unless it may have none."""
    own = _resolved(schema)
    values = own.get("additionalProperties", False if "properties" in own else {})
    return None if own.get("properties") or values is False else values


def properties_of(schema: Schema) -> list[tuple[str, object, bool]]:
    """Each one's name and schema, and whether it is required."""
    own = _resolved(schema)
    properties, required = own.get("properties"), _listed(own.get("required"))
    return (
        [(name, value, name in required) for name, value in properties.items()] if isinstance(properties, dict) else []
    )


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
    named, free = {name: value for name, value, _ in properties_of(schema)}, free_values_of(schema)
    branches = {name: branches_of(named.get(name, free), schema) for name in arguments}
    types = {name: {x["type"] for x in each} for name, each in branches.items() if all("type" in x for x in each)}
    return {name: _typed(value, types.get(name, set())) for name, value in arguments.items()}
