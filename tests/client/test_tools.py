"""Each family's spelling of a call: it is read, and its grammar allows it and nothing that can't be read."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.chat.messages import Tool, Toolset
from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import DSML, Tokenizer
from colibri_client.chat.tools.arguments import branches_of, typed
from colibri_client.chat.tools.choice import grammar_for, syntax_of
from colibri_client.chat.tools.invoke import Dsml, DsmlV4, MiniMax
from colibri_client.chat.tools.json_calls import DeepSeek, Kimi
from colibri_client.chat.tools.parser import ToolCallParser
from colibri_client.chat.tools.syntax import BareText
from colibri_client.generation.constraint import Constraint
from tests.client.test_grammars import allows
from tests.support import tiny
from tests.support.api import tokenizer_with

SCHEMA = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 0, "maximum": 99},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
        "via": {"anyOf": [{"$ref": "#/properties/units/items"}, {"type": "null"}]},
        "zip": {"type": "string"},
    },
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "required": ["zip"],
    "additionalProperties": False,
}
TOOLS = [Tool("weather", "", SCHEMA), Tool("ring", "", {})]
EXPECTED = [("weather", {"days": 10, "units": ["C"], "via": "F", "zip": "12345"}), ("ring", {})]
ARGUMENTS = json.dumps(EXPECTED[0][1])
FIRST, SECOND = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "ring", "arguments": {}}'
HERMES, GLM = ["<tool_call>", "</tool_call>"], ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
VALUES = {"days": "10", "units": '["C"]', "via": "F", "zip": "12345"}
BEGIN, END, (SEPARATOR, ALL_BEGIN, ALL_END) = DeepSeek.opening, DeepSeek.closing, DeepSeek.inner


def glm(gap):
    pairs = "".join(f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in VALUES.items())
    return HERMES + GLM, f"<tool_call>weather{gap}{pairs}</tool_call><tool_call>ring{gap}</tool_call>"


def invoked(prefix, attributes):
    """Both calls, as `invoke` tags. `attributes` gives a parameter's others, from whether it is a string."""
    parameters = "".join(
        f'<{prefix}parameter name="{key}"{attributes(key in ("via", "zip"))}>{value}</{prefix}parameter>\n'
        for key, value in VALUES.items()
    )
    calls = {"weather": parameters, "ring": ""}
    return "".join(f'<{prefix}invoke name="{name}">\n{inner}</{prefix}invoke>\n' for name, inner in calls.items())


def kimi(name, number, arguments):
    return f"{Kimi.opening}functions.{name}:{number}{Kimi.inner[0]}{arguments}{Kimi.closing}"


DSML_CALLS = invoked(DSML, lambda is_string: f' string="{json.dumps(is_string)}"')
# The tokens of its own, and two calls. The spelling also stands in for the template, which has the same signs.
FAMILIES = {
    "qwen3": (HERMES, f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    "granite": (["<|tool_call|>"], f"<|tool_call|>[{FIRST}, {SECOND}]"),
    "mixtral": (["[TOOL_CALLS]"], f"[TOOL_CALLS][{FIRST}, {SECOND}]"),
    "glm-5": glm(""),
    "glm-4.5": glm("\n"),
    "qwen3-coder": (
        HERMES,
        "<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in VALUES.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=ring>\n</function>\n</tool_call>",
    ),
    "gemma": (
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
        '<|tool_call>call:weather{days:10,units:[<|"|>C<|"|>],via:<|"|>F<|"|>,zip:<|"|>12345<|"|>}<tool_call|>'
        "<|tool_call>call:ring{}<tool_call|>",
    ),
    "deepseek-3.1": (
        [BEGIN, END, *DeepSeek.inner],
        f"{ALL_BEGIN}{BEGIN}weather{SEPARATOR}{ARGUMENTS}{END}{BEGIN}ring{SEPARATOR}{{}}{END}{ALL_END}",
    ),
    "deepseek-3": (
        [BEGIN, END, *DeepSeek.inner],
        f"{ALL_BEGIN}{BEGIN}function{SEPARATOR}weather\n```json\n{ARGUMENTS}\n```{END}"
        f"{BEGIN}function{SEPARATOR}ring\n```json\n{{}}\n```{END}{ALL_END}",
    ),
    "deepseek-3.2": ([DSML], f"{Dsml.opening}\n{DSML_CALLS}{Dsml.closing}"),
    "deepseek-4": ([DSML], f"{DsmlV4.opening}\n{DSML_CALLS}{DsmlV4.closing}"),
    "minimax": ([MiniMax.opening, MiniMax.closing], f"{MiniMax.opening}\n{invoked('', lambda _: '')}{MiniMax.closing}"),
    "kimi": (
        [Kimi.opening, Kimi.closing, *Kimi.inner],
        f"{Kimi.inner[1]}{kimi('weather', 0, ARGUMENTS)}{kimi('ring', 1, '{}')}{Kimi.inner[2]}",
    ),
}


class Family:
    def __init__(self, name):
        tags, self.text = FAMILIES[name]
        self.tokenizer = Tokenizer(tiny.documents() | {"tokenizer.json": tokenizer_with(tags).to_str()})
        self.syntax, self.tokens = (
            syntax_of(self.text, self.tokenizer.control_tokens),
            self.tokenizer.encode_raw(self.text),
        )

    def scan(self, tokens, is_cut=False, tools=TOOLS):
        scanner, decode = ToolCallParser(self.syntax, Toolset(tools)), self.tokenizer.text_stream()
        found = [scanner.feed(token, decode(token)) for token in tokens]
        found.append(scanner.flush(is_cut))
        calls = [(call.name, call.arguments) for _, calls in found for call in calls]
        return "".join(text for text, _ in found), calls


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return Family(request.param)


def test_calls_are_read_and_a_cut_one_is_left_out(family):
    assert family.scan([*b"Wait <a>.\n", *family.tokens]) == ("Wait <a>.", EXPECTED)
    for cut in range(len(family.tokens)):
        text, calls = family.scan(family.tokens[:cut], is_cut=True)
        assert calls == EXPECTED[: len(calls)]
        # An opening of several tokens is only text until it is whole.
        assert family.syntax.opening[:-1].startswith(text) if isinstance(family.syntax, Dsml) else not text


@given(data=st.data())
def test_a_garbled_call_is_no_crash(family, data):
    tokens = list(family.tokens)
    for _ in range(3):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(st.sampled_from(family.tokens))
    json.dumps(family.scan(tokens), allow_nan=False)


def test_the_grammar_follows_the_choice(family):
    def allowed(tokens, *choice, tools=TOOLS):
        return allows(grammar_for(family.syntax, Toolset(tools, *choice), None), tokens, family.tokenizer)

    choices = [("required",), ("required", "weather"), ("required", None, False), ("none",)]
    assert [allowed(family.tokens, *choice) for choice in choices] == [True, False, False, False]
    assert [allowed(b"Hi", choice) for choice in ("required", "none")] == [False, True]
    strict = [Tool("weather", "", SCHEMA, is_strict=True), TOOLS[1]]
    wrong = family.tokenizer.encode_raw(family.text.replace("10", "100"))
    assert [allowed([*b"Hi", *each], tools=strict) for each in ([], family.tokens, wrong)] == [True, True, False]


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_grammar_allows_is_a_valid_call(family, seed):
    grammar = grammar_for(family.syntax, Toolset(TOOLS, "required", "weather", False), None)
    constraint = Constraint(grammar, family.tokenizer, ReasoningParser(family.tokenizer, [], True))
    tokens, choose = [], random.Random(seed)
    while not constraint.is_complete:
        allowed = np.flatnonzero(constraint.allowed()).tolist()
        # It leans towards the example, or a string would hardly ever end.
        likely = (x for size in (12, 6, 3, 2, 1) for x in _following(family.tokens, tokens[-size:]) if x in allowed)
        tokens.append((choose.random() < 0.9 and next(likely, None)) or choose.choice(allowed))
        constraint.accept(tokens[-1])
    text, [(name, arguments)] = family.scan(tokens)
    assert (text, name) == ("", "weather")
    jsonschema.validate(arguments, SCHEMA)


def _following(example, end):
    return [example[at] for at in range(len(example) - 1, 0, -1) if example[:at][-len(end) :] == end]


def test_a_schema_may_be_a_reference_or_name_no_properties(family):
    described = SCHEMA["properties"] | {"zip": {"allOf": [{"$ref": "#/$defs/code"}], "description": "Where"}}
    definitions = SCHEMA["$defs"] | {"code": {"type": "string"}}
    inner = {"type": "object", "properties": described | {"via": {"$ref": "#/$defs/unit"}}}
    free = ({"type": "object"}, {"properties": {}, "additionalProperties": True})
    for schema in ({"$ref": "#/$defs/all", "$defs": definitions | {"all": inner}}, *free):
        tools = [Tool("weather", "", schema), TOOLS[1]]
        assert allows(grammar_for(family.syntax, Toolset(tools, "required"), None), family.tokens, family.tokenizer)
        assert "$ref" not in schema or family.scan(family.tokens, tools=tools) == ("", EXPECTED)


def test_free_values_have_their_type_and_a_reference_hides_no_keyword_beside_it():
    assert typed({"a": BareText("1")}, {"additionalProperties": {"type": "string"}}) == {"a": "1"}
    wider = {"type": "object", "allOf": [{"$ref": "#"}], "properties": {"a": {}}}
    [branch] = branches_of(wider, SCHEMA)
    assert list(branch["properties"]) == ["a", *SCHEMA["properties"]]


def test_gemmas_names_may_have_spaces_and_its_objects_are_objects():
    gemma, tools = Family("gemma"), [Tool("f", "", {"properties": {"a b": {"type": "object"}}})]
    good, bad = (gemma.tokenizer.encode_raw(f"<|tool_call>call:f{{a b:{x}}}<tool_call|>") for x in ("{c:1}", "1"))
    grammar = grammar_for(gemma.syntax, Toolset(tools, "required"), None)
    assert [allows(grammar, each, gemma.tokenizer) for each in (good, bad)] == [True, False]
    assert gemma.scan(good, tools=tools) == ("", [("f", {"a b": {"c": 1}})])


@pytest.mark.parametrize("call", ['{"name": "ring", "arguments": {"a": 1e999}}', '{"name": "", "arguments": {}}'])
def test_a_call_that_cannot_be_read_spoils_no_other(call):
    qwen, bad = Family("qwen3"), f"<tool_call>{call}</tool_call>"
    assert qwen.scan([*qwen.tokenizer.encode_raw(bad), *qwen.tokens]) == (bad, EXPECTED)


def test_granites_spelled_opening_is_read_and_held_to_the_schema():
    granite = Family("granite")
    grammar, spelled = grammar_for(granite.syntax, Toolset(TOOLS), None), f"<tool_call>[{FIRST}, {SECOND}]".encode()
    assert granite.scan(spelled) == ("", EXPECTED)
    assert [allows(grammar, x, granite.tokenizer) for x in (spelled, b"<tool_call>[{}]", b"<tool")] == [
        True,
        False,
        True,
    ]
