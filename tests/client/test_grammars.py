"""Answers held to GBNF and to JSON Schema."""

import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client import ColibriError
from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.constraint import Constraint
from colibri_client.grammar.gbnf import from_gbnf
from colibri_client.grammar.lark import from_choices, from_regex, from_schema
from colibri_client.grammar.matcher import GrammarError
from tests.support import tiny

TOKENIZER = Tokenizer(tiny.documents())


def allows(grammar, tokens, tokenizer=TOKENIZER):
    constraint = Constraint(grammar, tokenizer, ReasoningParser(tokenizer, [], is_raw=True))
    for token in tokens:
        if not constraint.allowed()[token]:
            return False
        constraint.accept(token)
    return bool(constraint.allowed()[tiny.END])


# Each expression as GBNF, and as a regular expression.
atoms = st.sampled_from([('"a"', "a"), ('"ab"', "ab"), ("[a-b]", "[a-b]"), ("[^a]", "[^a]"), (".", "."), ('"é"', "é")])
repeats = st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{2,}", "{0,1}"])
expressions = st.recursive(
    atoms,
    lambda inner: (
        st.builds(lambda x, times: tuple(f"({each}){times}" for each in x), inner, repeats)
        | st.builds(lambda x, y: (f"{x[0]} {y[0]}", x[1] + y[1]), inner, inner)
        | st.builds(lambda x, y: (f"({x[0]} | {y[0]})", f"({x[1]}|{y[1]})"), inner, inner)
    ),
    max_leaves=5,
)


@given(expression=expressions, texts=st.lists(st.text("abé", max_size=5), min_size=8, max_size=8))
def test_gbnf_allows_what_it_says_and_no_more(expression, texts):
    grammar = from_gbnf(f"root ::= Some-part # why\nSome-part ::= {expression[0]}")
    for text in texts:
        assert allows(grammar, text.encode()) == bool(re.fullmatch(expression[1], text))


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= [a-z]+ "s"', "cats", "cat"),
        (r'root ::= "\"\\\n\x41\u00e9\U0001F642" [\]\t/-]', '"\\\nAé🙂-', '"\\\nAé🙂a'),
        ('root ::= "(" root ")" root | ""', "(())()", "(()"),
        ("root ::= (\n  [一-龯]\n  | start\n)+\nstart ::= [0-9]", "中1文", "中a"),
    ],
)
def test_gbnf_has_escapes_and_recursion(source, good, bad):
    assert [allows(from_gbnf(source), text.encode()) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("", "root"), ("root ::= x", "x is not"), ('root ::= "a', "bad grammar"), ("root ::= " + "(" * 9999, "deeply")],
    ids=range(4),
)
def test_bad_gbnf_is_named(source, cause):
    with pytest.raises(ColibriError, match=cause):
        from_gbnf(source)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"\d+/\d", "12/3", "\u0661/3"), ("^a|b$", "b", "ab"), ("a\nb*", "a\n", "a"), ("", "", "a"), ("a*", "", "b")],
)
def test_a_regular_expression_holds_the_whole_answer(pattern, good, bad):
    assert [allows(from_regex(pattern), text.encode()) for text in (good, bad)] == [True, False]


@given(choices=st.lists(st.text('a"\\\n\x7f🙂', max_size=3), min_size=1, max_size=4), other=st.text("ab", max_size=2))
def test_choices_allow_themselves_alone(choices, other):
    for text in (*choices, other):
        assert allows(from_choices(choices), text.encode()) == (text in choices)


def test_a_bad_pattern_or_no_choice_is_refused():
    for grammar in (lambda: from_regex("(a"), lambda: from_regex("(?!a)b"), lambda: from_choices([])):
        with pytest.raises(GrammarError, match="bad grammar"):
            allows(grammar(), b"")


def test_run_follows_a_schema_and_drafts_what_it_forces(sandbox, tmp_path, small):
    properties = {"a long näme": {"type": "boolean"}, "another": {"type": "integer", "minimum": 5, "maximum": 40}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    (path := tmp_path / "a schema.json").write_text(json.dumps(schema, indent=1), "utf-8-sig", newline="\r\n")
    plain, drafted = (
        sandbox.answer(small, "Hi", f"--json-schema={path}", "--seed=1", f"--draft={draft}") for draft in (0, "auto")
    )
    jsonschema.validate(json.loads(drafted["text"]), schema)
    assert (drafted["token_ids"], drafted["finish_reason"]) == (plain["token_ids"], "stop")
    assert drafted["forwards"] < plain["forwards"] / 3


def test_a_bad_file_is_refused_before_the_model_loads(sandbox, tmp_path):
    for flag, text, cause in (
        ("--json-schema", "{", "truncated"),
        ("--json-schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("--json-schema", '{"name": "a", "schema": {}}', 'only what is under "schema"'),
        ("--grammar", r'root ::= "\UFFFFFFFF"', "bad grammar"),
        ("--grammar", "root ::= [z-a]", "bad grammar"),
        ("--grammar", 'root ::= "a"'.encode("utf-16-le").decode(), "UTF-16"),
        ("--json-schema", '{"$ref": "#"}', "leads back to itself"),
    ):
        (path := tmp_path / "bad").write_text(text)
        said = sandbox.client("run", "absent", "Hi", flag, path, code=1).stderr
        assert (str(path) in said, cause in said) == (True, True), said
    assert not sandbox.socket.exists()


def test_the_prompt_can_be_shown(sandbox, small):
    assert (
        sandbox.client("run", small, "é", "--show-prompt").stdout
        == "<|role|>user<|text|>é<|end|><|role|>assistant<|text|>"
    )


def test_long_chains_of_references_compile_or_are_refused():
    def schema(length):
        links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
        return from_schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})

    def gbnf(length):
        return from_gbnf(
            "root ::= r0\n" + "".join(f'r{n} ::= "[" r{n + 1} | "[]"\n' for n in range(length)) + f'r{length} ::= "x"'
        )

    for build in (schema, gbnf):
        assert allows(build(2400), b"[]")
        with pytest.raises(ColibriError, match="10000 allowed"):
            build(9000)
