"""How much of a JSON Schema a grammar can enforce. Schemas come from clients, so any part may be malformed."""

import copy
import json
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.matcher import GrammarError, check_chain, check_size, compiling, problem_with
from colibri_client.grammar.string_formats import FORMATS

MAX_OPTIONAL_PROPERTIES = 2000  # of one object. A mask's time grows with their square

# With free white space a model can pad for ever, and little would be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPACT = {"item_separator": ",", "key_separator": ":"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_NAMING_SCHEMAS = ("properties", "patternProperties", *_DEFINITIONS)
_HOLDING_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *COMBINATORS)
# Values with which a keyword that llguidance lacks forbids nothing.
_HARMLESS: dict[str, list[object]] = {
    "propertyNames": [True, {}, {"type": "string"}],
    "uniqueItems": [False],
    "unevaluatedProperties": [True, {}],
    "unevaluatedItems": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def target_of(reference: object, root: Schema) -> Schema | None:
    """None unless it is a pointer to a schema within `root`."""
    start, *keys = unquote(str(reference)).split("/")
    found: Any = root if start == "#" else None
    for key in (key.replace("~1", "/").replace("~0", "~") for key in keys):
        members = {str(index): each for index, each in enumerate(found)} if isinstance(found, list) else found
        found = members.get(key) if isinstance(members, dict) else None
    return found if isinstance(found, dict) else {} if found is True else None


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """With copies of whatever it refers to in `root`."""
    names = dict[str, str]()
    waiting = list[str]()
    definitions = {}

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if not isinstance(value, dict):
            return value
        own = {key: copied(each) for key, each in value.items()}
        reference = value.get("$ref")
        if isinstance(reference, str):
            if reference not in names:
                names[reference] = str(len(names))
                waiting.append(reference)
            own["$ref"] = f"#/$defs/{names[reference]}"
        return own

    whole: Schema = copied(schema)
    while waiting:
        reference = waiting.pop()
        definitions[names[reference]] = copied(target_of(reference, root) or {})
    return whole | {"$defs": definitions}


def _longest_chain(schema: Schema) -> int:
    """At most: each reference is followed once, from the deepest place that has it."""
    depths = dict[str, int]()
    level = list[object]([schema])
    depth = 0
    while level:
        depth += 1
        depths |= {str(each["$ref"]): depth for each in level if isinstance(each, dict) and "$ref" in each}
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [each for values in inner for each in values]
    return sum(depths.values())


def json_value(schema: Schema, is_strict: bool = True, is_compact: bool = False) -> str:
    """A Lark expression, for a schema that is `enforceable`."""
    check_chain(_longest_chain(schema))
    options = _LAYOUT | (_COMPACT if is_compact else {}) | ({} if is_strict else _LENIENT)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each once, with the path of the property that it describes."""
    waiting = deque[tuple[str, object]]([("", root)])
    seen = set[int]()
    while waiting:
        path, schema = waiting.popleft()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield path, schema
        for keyword in _NAMING_SCHEMAS:
            named = schema.get(keyword)
            if isinstance(named, dict):
                waiting.extend((f"{path}.{name}"[-200:].lstrip("."), each) for name, each in named.items())
        waiting.extend((path, each) for keyword in _HOLDING_SCHEMAS for each in listed(schema.get(keyword)))
        waiting.append((path, target_of(schema.get("$ref"), root)))


def _refusal(path: str, problem: str) -> GrammarError:
    return GrammarError(f"bad grammar: {f'in the property {path!r}, ' if path else ''}{problem}")


def check_references(root: Schema) -> None:
    """Refuse a schema that only refers to itself."""
    cleared = set[int]()
    for path, start in _subschemas(root):
        followed = set[int]()
        reference = None
        schema: object = start
        while isinstance(schema, dict) and id(schema) not in cleared:
            if id(schema) in followed:
                problem = f'"$ref": {json.dumps(reference)} leads back to itself, so it describes no value'
                raise _refusal(path, f"{problem}. A schema can refer to itself only within a property or an item")
            followed.add(id(schema))
            if "$ref" in schema:
                schema = target_of(reference := schema["$ref"], root)
            else:
                members = [each for keyword in COMBINATORS for each in listed(schema.get(keyword))]
                schema = members[0] if len(members) == 1 else None
        cleared |= followed


def _check_properties(path: str, schema: Schema) -> None:
    properties = schema.get("properties")
    if isinstance(properties, dict):
        optional = len(properties) - len(listed(schema.get("required")))
        if optional > MAX_OPTIONAL_PROPERTIES:
            raise _refusal(path, f"there are {optional} optional properties, of {MAX_OPTIONAL_PROPERTIES} allowed")


def _drop_harmless(schema: Schema) -> None:
    for keyword, values in _HARMLESS.items():
        if schema.get(keyword) in values:
            del schema[keyword]
    if str(schema.get("format")) not in FORMATS:  # the standard makes any other a note
        schema.pop("format", None)
    if "//json-schema.org/" not in str(schema.get("$schema")):
        schema.pop("$schema", None)


def _problem(schema: Schema, is_strict: bool) -> str | None:
    return problem_with(f"start: {json_value(schema, is_strict)}")


def _hollow(keyword: str, value: object) -> object:
    """Without the schemas within it, which are tried by themselves."""
    if keyword in _NAMING_SCHEMAS and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if keyword in _HOLDING_SCHEMAS and isinstance(value, dict | list):
        return {} if isinstance(value, dict) else [{} if isinstance(each, dict) else each for each in value]
    return value


def _unenforceable(schema: Schema, root: Schema, is_strict: bool) -> Iterator[tuple[str, str]]:
    """Its own keywords that llguidance refuses, each with the reason. They are found by trying them."""
    if "$ref" in schema and target_of(schema["$ref"], root) is None:
        yield "$ref", f"{schema['$ref']!r:.100} is not within this schema"
    own = {key: _hollow(key, value) for key, value in schema.items() if key not in ("$ref", "oneOf", *_DEFINITIONS)}
    if _problem(own, is_strict):
        kept: Schema = {}
        for keyword in sorted(own, key=lambda each: each not in ("type", "properties", "required")):
            problem = _problem(kept | {keyword: own[keyword]}, is_strict)
            if problem and "unsatisfiable" not in problem.lower():
                yield keyword, problem
            else:
                kept[keyword] = own[keyword]


def _refuse_strictly(root: Schema, problem: str) -> GrammarError:
    advice = "Remove it, or don't ask for strict"
    for path, schema in _subschemas(root):
        for keyword, reason in _unenforceable(schema, root, is_strict=True):
            return _refusal(path, f"{keyword} can't be enforced ({reason}). {advice}")
    for path, schema in reversed(list(_subschemas(root))):  # the innermost, since the others fail with it
        if "oneOf" in schema and "oneOf" in (_problem(standing_alone(schema, root), is_strict=True) or ""):
            return _refusal(path, "oneOf can't be enforced, since a value might match two branches. Use anyOf")
    return _refusal("", problem)


def _loosen(root: Schema, forgives_mistakes: bool) -> None:
    for path, schema in _subschemas(root):
        for keyword, reason in list(_unenforceable(schema, root, is_strict=False)):
            if keyword in ("type", "$ref") and not forgives_mistakes:
                raise _refusal(path, f"{keyword} is wrong ({reason})")
            del schema[keyword]
            if keyword == "patternProperties":  # or it would apply to the names that the patterns allowed
                schema.pop("additionalProperties", None)
    if "circular references" in (_problem(root, is_strict=False) or ""):  # these can have no keyword beside them
        for _, schema in list(_subschemas(root)):
            match schema:
                case {"$ref": reference} | {"allOf": [{"$ref": reference}]} if "properties" not in schema:
                    for keyword in schema.keys() - _DEFINITIONS:
                        del schema[keyword]
                    schema["$ref"] = reference


def enforceable(schema: Schema, is_strict: bool, forgives_mistakes: bool = False) -> Schema:
    """A copy without the keywords that can't be enforced. If it is strict, one that forbids anything is an error.

    A type that doesn't exist, or a reference to nothing, is a mistake, and an error unless mistakes are forgiven.
    """
    check_size(len(json.dumps(schema)))
    check_chain(_longest_chain(schema))
    check_references(root := copy.deepcopy(schema))
    for path, each in _subschemas(root):
        _check_properties(path, each)
        _drop_harmless(each)

    def settle() -> None:
        problem = _problem(root, is_strict)
        if not problem:
            return
        if is_strict:
            raise _refuse_strictly(root, problem)
        _loosen(root, forgives_mistakes)
        if problem := _problem(root, is_strict):
            raise _refusal("", problem)

    compiling(settle)
    return root
