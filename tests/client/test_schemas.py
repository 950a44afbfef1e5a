"""Schemas as generators write them: what can be enforced is, and only `strict` makes the rest an error."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.arguments import typed
from colibri_client.chat.tools.syntax import BareText
from colibri_client.grammar.lark import from_schema
from colibri_client.grammar.matcher import GrammarError
from tests.client.test_grammars import allows
from tests.support.turns import ForbiddenError, Turn, play

ZIP = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]}
LAT = {"type": "object", "properties": {"lat": {"type": "number"}}, "required": ["lat"]}
ROOTS = [
    {"type": "object", "anyOf": [ZIP, LAT]},
    {"oneOf": [ZIP, LAT]},
    {"type": "object", "allOf": [ZIP, {"properties": {"lat": {"type": "number"}}}]},
    {"type": "object", "$ref": "#/$defs/a", "$defs": {"a": {"oneOf": [{"$ref": "#/$defs/b"}, LAT]}, "b": ZIP}},
    {"properties": ZIP["properties"] | LAT["properties"], "oneOf": [{"required": ["zip"]}, {"required": ["lat"]}]},
    {"type": "object", "properties": {"unit": {"type": "string"}}, "anyOf": [ZIP, LAT]},
]
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}


def call(family, **arguments):
    """Of the tool `find`."""
    pairs = arguments.items()
    if family == "coder":
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
        return f"<tool_call>\n<function=find>\n{body}</function>\n</tool_call>"
    if family == "glm-5":
        body = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in pairs)
        return f"<tool_call>find{body}</tool_call>"
    if family == "gemma":
        body = ",".join(f'{key}:<|"|>{x}<|"|>' if isinstance(x, str) else f"{key}:{x}" for key, x in pairs)
        return f"<|tool_call>call:find{{{body}}}<tool_call|>"
    return f"<tool_call>\n{json.dumps({'name': 'find', 'arguments': arguments})}\n</tool_call>"


def holding(a):
    return {"type": "object", "properties": {"a": a}, "required": ["a"]}


every_family = pytest.mark.parametrize("family", ["coder", "glm-5", "gemma", "qwen3"])


@every_family
@pytest.mark.parametrize("root", ROOTS)
def test_arguments_are_found_through_the_roots_combinators(family, root):
    tools = [Tool("find", "", root)]
    for mode in ("auto", "strict"):
        assert play(family, call(family, zip="10115"), tools, mode) == Turn("", [("find", {"zip": "10115"})])
    wrong = [{}, {"bogus": "1"}] + [{"lat": 1, "zip": "1"}, {"zip": "1", "lat": 1}] * ("allOf" not in root)
    for arguments in wrong:
        with pytest.raises(ForbiddenError):
            play(family, call(family, **arguments), tools, "strict")


def test_the_branch_that_fits_decides_a_type():
    def kind(name, type_):
        return {"properties": {"kind": {"const": name}, "id": {"type": type_}}}

    schema = {"oneOf": [kind("user", "integer"), kind("zip", "string")]}
    assert [typed({"kind": BareText(each), "id": BareText("7")}, schema)["id"] for each in ("user", "zip")] == [7, "7"]


def test_a_schema_with_endless_combinations_types_nothing_and_is_refused():
    root = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    assert typed({"a": BareText("1")}, root) == {"a": 1}
    with pytest.raises(GrammarError, match="too many combinations"):
        play("coder", "", [Tool("find", "", root)], "required")


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        (LOOKAHEAD, "pattern", "-A", "long"),
        ({"type": "string", "pattern": r"(a)\1\b"}, "pattern", "b", 1),
        ({"type": "array", "items": LOOKAHEAD}, "pattern", ["-"], [1]),
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, "uniqueItems", [1, 1], [1, 2, 3]),
        ({"type": "number", "minimum": 2, "maximum": 1.7976931348623157e308}, "maximum", 3, 1),
        ({"type": "object", "patternProperties": {"(?!a)": {}}, "additionalProperties": False}, "pattern", {"b": 1}, 1),
        ({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}, "oneOf", "ab", 1),
    ],
)
def test_what_cannot_be_enforced_is_passed_over_unless_strict(schema, keyword, good, bad):
    grammar = from_schema(holding(schema), is_strict=False)
    assert [allows(grammar, json.dumps({"a": each}).encode()) for each in (good, bad)] == [True, False]
    with pytest.raises(GrammarError, match=rf"property 'b\.a', \S*{keyword}"):
        from_schema({"properties": {"c": {"type": "string"}, "b": holding(schema)}})


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "string", "format": "file-path"}, "a"),
        ({"type": "string", "format": "uri-reference"}, "a"),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
            {"b": ""},
        ),
        ({"type": "array", "uniqueItems": False}, [1, 1]),
        ({"const": {"format": "x", "uniqueItems": False}}, {"format": "x", "uniqueItems": False}),
        ({"type": "object", "properties": {"format": {}}, "additionalProperties": False}, {"format": 1}),
    ],
)
def test_what_forbids_nothing_is_no_error_even_when_strict(schema, good):
    grammar = from_schema(holding(schema))
    assert [allows(grammar, json.dumps({"a": each}).encode()) for each in (good, 1)] == [True, False]


@every_family
def test_only_a_strict_tools_schema_can_be_refused(family):
    loose, strict = Tool("find", "", holding(LOOKAHEAD)), Tool("now", "", {}, is_strict=True)
    for tools, mode in (([loose], "required"), ([loose, strict], "auto")):
        assert play(family, call(family, a="-A"), tools, mode).calls == [("find", {"a": "-A"})]
    with pytest.raises(GrammarError, match=r"tool 'find'.* property 'a', pattern"):
        play(family, "", [loose], "strict")


@every_family
@pytest.mark.parametrize("mistake", [{"type": "str"}, {"$ref": "#/$defs/absent"}])
def test_a_mistake_is_forgiven_in_a_tool_alone(family, mistake):
    tools = [Tool("find", "", holding(mistake))]
    assert play(family, call(family, a="b"), tools, "required").calls == [("find", {"a": "b"})]
    with pytest.raises(GrammarError, match=r"property 'a', .* is wrong"):
        from_schema(holding(mistake), is_strict=False)


@every_family
def test_a_strings_pattern_and_length_hold_in_every_family(family):
    tools = [Tool("find", "", holding({"type": "string", "pattern": r"^\d+$|x[$|]", "minLength": 2, "maxLength": 4}))]
    for good in ("12", "ax|b"):
        assert play(family, call(family, a=good), tools, "strict").calls == [("find", {"a": good})]
    for bad in ("1", "12345", "a12"):
        with pytest.raises(ForbiddenError):
            play(family, call(family, a=bad), tools, "strict")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2024-02-30"),
        ("date-time", "2000-12-31T23:59:01.5+02:00", "2000-11-31T23:59:01Z"),
        ("duration", "P1Y2MT3H", "P"),
        ("email", "a.b@example.org", "a b@example.org"),
        ("hostname", "a-b.example", "-a"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("time", "01:02:03Z", "24:02:03Z"),
        ("uri", "https://example.org/a?b=%20#c", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_a_known_format_holds_with_and_without_quotes(name, good, bad):
    tools = [Tool("find", "", holding({"type": "string", "format": name}))]
    for family in ("qwen3", "coder"):
        assert play(family, call(family, a=good), tools, "strict").calls == [("find", {"a": good})]
        with pytest.raises(ForbiddenError):
            play(family, call(family, a=bad), tools, "strict")


@every_family
def test_a_tool_may_refer_to_itself_many_times(family):
    tools = [Tool("find", "", {"properties": {"a": {"type": "integer"}} | {f"p{n}": {"$ref": "#"} for n in range(30)}})]
    assert play(family, call(family, a=1, p1={}), tools, "strict").calls == [("find", {"a": 1, "p1": {}})]


def test_a_recursive_reference_with_a_keyword_beside_it_holds_unless_strict():
    node = {"type": "object", "properties": {"next": {"$ref": "#", "type": "object"}}, "additionalProperties": False}
    grammar = from_schema(node, is_strict=False)
    assert [allows(grammar, each) for each in (b'{"next": {"next": {}}}', b'{"next": 1}')] == [True, False]


@every_family
def test_500_optional_properties_work_and_too_many_are_refused_at_once(family):
    def wide(count):
        return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}

    assert play(family, call(family, p7=1), [Tool("find", "", wide(500))], "strict").calls == [("find", {"p7": 1})]
    assert allows(from_schema(wide(500)), b'{"p7": 1}')
    with pytest.raises(GrammarError, match="2001 optional properties, of 2000"):
        from_schema(wide(2001), is_strict=False)


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#"}, {"type": "object", "allOf": [{"$ref": "#"}]}, holding({"$ref": "#/properties/a"})],
)
def test_a_schema_that_only_refers_to_itself_is_named(schema, is_strict):
    with pytest.raises(GrammarError, match="leads back to itself"):
        from_schema(schema, is_strict)


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "required", "additionalProperties", "items", "prefixItems", "enum", "const", "a"),
        *("allOf", "anyOf", "oneOf", "$ref", "$defs", "propertyNames"),
        *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minimum"),
    ]
)
NONSENSE = st.recursive(
    st.sampled_from(
        ["string", "object", "array", "integer", "date", "a", "#", "#/$defs/a", 2, -1, 1.5, True, False, None]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=10,
)


@every_family
@settings(max_examples=30)
@given(schema=st.dictionaries(KEYWORDS, NONSENSE, max_size=4), is_root=st.booleans(), is_strict=st.booleans())
def test_a_malformed_schema_is_at_worst_refused(family, schema, is_root, is_strict):
    tools, text = [Tool("find", "", schema if is_root else holding(schema), is_strict)], call(family, a="b")
    assert typed({"a": BareText("b")}, tools[0].parameters) == {"a": "b"}
    with suppress(GrammarError, ForbiddenError):
        assert play(family, text, tools, "required").calls == [("find", {"a": "b"})]
