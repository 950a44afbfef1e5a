"""What models really write: a slip with one plain reading is a call, however the text is cut into tokens."""

import json
import re
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_client.chat.messages import Tool, Toolset
from colibri_client.chat.tokenizer import DSML
from colibri_client.chat.tools.choice import syntax_of
from colibri_client.chat.tools.invoke import Dsml, MiniMax
from colibri_client.chat.tools.json_calls import DeepSeek, Kimi
from colibri_client.chat.tools.literals import literal
from tests.support.turns import FAMILIES, GREP, ForbiddenError, Turn, play, play_tokens, tokenizer_of

NOW, TODO, FIVE = ("now", {}), ("grep", {"pattern": "TODO"}), ("grep", {"pattern": "TODO", "limit": 5})
PATTERN = "<parameter=pattern>\nTODO\n</parameter>\n"
FUNCTION = f"<function=grep>\n{PATTERN}</function>"
PAIR = "<arg_key>pattern</arg_key><arg_value>TODO</arg_value>"
INVOKE = '<invoke name="grep">\n<parameter name="pattern">TODO</parameter>'
OBJECT, NOW_OBJECT = '{"name": "grep", "arguments": {"pattern": "TODO"}}', '{"name": "now", "arguments": {}}'
HERMES_NOW = f"<tool_call>\n{NOW_OBJECT}\n</tool_call>"
BEGIN, END, (SEPARATOR, ALL_BEGIN, ALL_END) = DeepSeek.opening, DeepSeek.closing, DeepSeek.inner


def coder(parameters):
    return f"<tool_call>\n<function=grep>\n{parameters}</function>\n</tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:grep{{{arguments}}}<tool_call|>"


def grep(pattern, **others):
    return ("grep", {"pattern": pattern, **others})


# These are allowed by its grammars too.
CODER_SLIPS = [
    (f"{FUNCTION}\n</tool_call>", [TODO]),
    (f"<tool_call>\n{FUNCTION}", [TODO]),
    (f"{FUNCTION}\n<function=now>\n</function>", [TODO, NOW]),
    (f"<tool_call>\n{FUNCTION}\n<function=now>\n</function>\n</tool_call>", [TODO, NOW]),
    (coder("<parameter=pattern>\nTODO\n<parameter=limit>\n5\n</parameter>\n"), [FIVE]),
    (coder(f"{PATTERN}<parameter=limit>\n5\n"), [FIVE]),
    (coder("<parameter=pattern>\nTODO\n<parameter=limit>\n5\n"), [FIVE]),
    (coder("<parameter=pattern>\nTODO\n"), [TODO]),
    *(
        (coder(f"<parameter=pattern>\n{value}\n</parameter>\n"), [grep(value)])
        for value in ("a </parameter> b", "a <parameter=limit>y</parameter>", "")
    ),
    (coder("<parameter=pattern>\n<f>\n</function>\n<g>\n</parameter>\n"), [grep("<f>\n</function>\n<g>")]),
]
CALLS = [
    *(("coder", text, calls) for text, calls in CODER_SLIPS),
    *(
        ("coder", coder(f"<parameter=pattern>\n{value}\n</parameter>\n"), [grep(value)])
        for value in ("a </tool_call> b", "<parameter=x>y</parameter>", "a</parameter><parameter=x>b", " a\n\n")
    ),
    ("coder", "<function=grep>\n<parameter=pattern>\nTODO\n</function>", [TODO]),
    ("coder", f"<function=grep>\n<parameter=pattern>\na\n</function>\n{FUNCTION}", [grep("a"), TODO]),
    ("coder", f"<tool_call>\n<tool_call>\n{FUNCTION}\n</tool_call>\n</tool_call>", [TODO]),
    ("coder", f"<tool_call>\n<function=grep>\n{PATTERN}</tool_call>", [TODO]),
    ("coder", coder(f"{PATTERN}</parameter>\n"), [TODO]),
    ("coder", coder("<parameter=pattern>TODO</parameter><parameter=limit>5</parameter>"), [FIVE]),
    ("coder", coder("<parameter=limit>\n5\n<parameter=pattern>\nTODO\n"), [FIVE]),
    ("coder", '<function=grep>{"pattern": "TODO"}</function>', [TODO]),
    ("coder", coder("<parameter=pattern>\nTODO</parameter><parameter=limit>\n5</parameter>\n"), [FIVE]),
    ("coder", coder("<parameter=pattern>\nTODO\n  <parameter=limit>\n5\n</parameter>\n"), [FIVE]),
    ("coder", f"<function=grep>\n{PATTERN}{FUNCTION}", [TODO, TODO]),
    ("coder", HERMES_NOW, [NOW]),
    ("glm-5", "<tool_call>grep<arg_key>pattern</arg_key><arg_value>TODO</arg_key></tool_call>", [TODO]),
    ("glm-5", "<tool_call>now</arg_value></tool_call>", [NOW]),
    ("glm-5", "<tool_call>now</arg_key></tool_call>", [NOW]),
    ("glm-5", "<tool_call>now<arg_key></arg_key><arg_value></arg_value></tool_call>", [NOW]),
    ("glm-5", f"<tool_call><tool_call>grep{PAIR}</tool_call></tool_call>", [TODO]),
    ("glm-5", "<tool_call>grep pattern</arg_key><arg_value>TODO</arg_value></tool_call>", [TODO]),
    ("glm-5", "<tool_call>greppattern</arg_key><arg_value>TODO</arg_value></tool_call>", [TODO]),
    ("glm-5", f"<tool_call>grep</arg_key>{PAIR}</arg_value></tool_call>", [TODO]),
    ("glm-5", f"<tool_call>grep<arg_key>{PAIR}limit</arg_key><arg_value><arg_value>5</arg_value></tool_call>", [FIVE]),
    ("glm-5", "<tool_call>grep<arg_key>pattern<arg_value>TODO<arg_key>limit</arg_key>5</tool_call>", [FIVE]),
    ("glm-5", f"<tool_call>grep{PAIR}<tool_call>now</tool_call>", [TODO, NOW]),
    ("glm-5", f"<tool_call>grep{PAIR}", [TODO]),
    ("glm-5", f"<tool_call>grep{PAIR.replace('TODO', 'a</tool_call>b')}</tool_call>", [grep("a</tool_call>b")]),
    ("glm-5", f"<tool_call>grep{PAIR.replace('TODO', 'a</arg_value> b')}</tool_call>", [grep("a</arg_value> b")]),
    ("glm-5", '<tool_call>grep{"pattern": "TODO"}</tool_call>', [TODO]),
    ("glm-5", HERMES_NOW, [NOW]),
    ("glm-4.5", "<tool_call>grep\npattern</arg_key>\n<arg_value>TODO\n</tool_call>", [TODO]),
    ("gemma", gemma('pattern:"x:None"'), [grep("x:None")]),
    ("gemma", gemma("'pattern':<|\"|>TODO<|\"|>"), [TODO]),
    ("gemma", gemma('pattern:"a, b: c"'), [grep("a, b: c")]),
    ("gemma", gemma("pattern:'TODO'"), [TODO]),
    ("gemma", gemma('pattern=<|"|>TODO<|"|>,limit=5'), [FIVE]),
    ("gemma", gemma('pattern:<|"|>a<|"|>,limit: None'), [grep("a", limit=None)]),
    ("gemma", gemma('pattern:<|"|>x:None "\\n<|"|>'), [grep('x:None "\\n')]),
    (
        "gemma",
        gemma('<|"|>a<|"|>:[{"b c"=True, d e: \'it\\\'s\'},]'),
        [("grep", {"a": [{"b c": True, "d e": "it's"}]})],
    ),
    ("gemma", gemma('pattern<|"|>:<|"|>TODO<|"|>'), [TODO]),
    ("gemma", "<|tool_call><|tool_call>call:grep(pattern='TODO')<tool_call|><|tool_call>call:now{}", [TODO, NOW]),
    ("qwen3", f"<tool_call>\n<tool_call>\n{OBJECT}\n<tool_call>\n{NOW_OBJECT}", [TODO, NOW]),
    ("qwen3", f"<tool_call>\n{OBJECT}}}\n{NOW_OBJECT}\n</tool_call>", [TODO, NOW]),
    ("qwen3", f"<tool_call>\n{OBJECT[:-1]}\n</tool_call>", [TODO]),
    (
        "qwen3",
        "<tool_call>{'name': 'grep', 'args': {'pattern': '\\d', 'limit': None}}</tool_call>",
        [grep("\\d", limit=None)],
    ),
    ("qwen3", '<tool_call>{"name": "grep</tool_call>", "pattern": "TODO"}</tool_call>', [TODO]),
    ("mixtral", f"[TOOL_CALLS][TOOL_CALLS] [{OBJECT}, {NOW_OBJECT}", [TODO, NOW]),
    ("mistral", '[TOOL_CALLS]grep[ARGS]{"pattern": "TODO"}[TOOL_CALLS]now[ARGS]{}', [TODO, NOW]),
    ("mistral", '[TOOL_CALLS]grep[CALL_ID]a1b2c3d4e[ARGS]{"pattern": "TODO"}', [TODO]),
    ("mistral", '[TOOL_CALLS][TOOL_CALLS]grep[ARGS][ARGS]{"pattern": "}"}[TOOL_CALLS]now', [grep("}"), NOW]),
    ("mistral", f"[TOOL_CALLS][{OBJECT}, {NOW_OBJECT}]", [TODO, NOW]),
    ("deepseek-3.1", f'{BEGIN}{BEGIN}grep{SEPARATOR}{SEPARATOR}{{"pattern": "TODO"}}{ALL_END}', [TODO]),
    ("kimi", f'{Kimi.opening}grep{{"pattern": "TODO"}}{Kimi.opening}functions.now:1{Kimi.closing}', [TODO, NOW]),
    ("minimax", f"{MiniMax.opening}{INVOKE}</invoke><invoke name=now></invoke>", [TODO, NOW]),
    ("minimax", f"{MiniMax.opening}{MiniMax.opening}{INVOKE}\n{MiniMax.closing}", [TODO]),
    ("minimax", f"{MiniMax.opening}{INVOKE.replace('TODO', 'a</parameter> b')}</invoke>", [grep("a</parameter> b")]),
    ("deepseek-3.2", Dsml.opening + re.sub("(</?)", rf"\1{DSML}", f"{INVOKE}</invoke>"), [TODO]),
    ("deepseek-3", f"{ALL_BEGIN}{BEGIN}function{SEPARATOR}now\n{{}}{END}{ALL_END}", [NOW]),
]
NO_CALLS = [
    ("coder", "Write <function=other>\n</function> there."),
    ("coder", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
    ("coder", "Use <function=grep> for that."),
    ("coder", "<function=grep>\n<parameter=pattern>\nTO"),
    ("glm-5", "<tool_call>I can't do that</tool_call>"),
    ("glm-5", "<tool_call>grep<arg_key>pattern</tool_call>"),
    ("glm-5", "<tool_call>grep<arg_key>pattern</arg_key><arg_value>TO"),
    ("minimax", f"{MiniMax.opening}I can't.{MiniMax.closing}"),
    ("minimax", MiniMax.opening + INVOKE.removesuffix("</parameter>")),
    ("gemma", gemma("pattern:two words")),
    ("qwen3", '<tool_call>{"name": "grep", "arguments": {"pattern": "TO'),
    ("qwen3", '<tool_call>{"name": "grep", "arguments": {"pattern": "\\ud83d"}}</tool_call>'),
]
IN_REASONING = [
    ("qwen3", "<think>\n", HERMES_NOW, "</think>"),
    ("coder", "<think>\n", "<tool_call>\n<function=now>\n</function>\n</tool_call>", "</think>"),
    ("glm-4.5", "\n<think>", "<tool_call>now\n</tool_call>", "</think>"),
    ("gemma", "<|channel>thought\n", "<|tool_call>call:now{}<tool_call|>", "<channel|>"),
    (
        "kimi",
        "<think>",
        f"{Kimi.inner[1]}{Kimi.opening}functions.now:0{Kimi.inner[0]}{{}}{Kimi.closing}{Kimi.inner[2]}",
        "</think>",
    ),
    ("minimax", "<think>\n", f'{MiniMax.opening}\n<invoke name="now">\n</invoke>\n{MiniMax.closing}', "</think>"),
    ("mistral", "[THINK]", "[TOOL_CALLS]now[ARGS]{}", "[/THINK]"),
    ("mixtral", "[THINK]", f"[TOOL_CALLS][{NOW_OBJECT}]", "[/THINK]"),
    ("deepseek-3.1", "<think>", f"{ALL_BEGIN}{BEGIN}now{SEPARATOR}{{}}{END}{ALL_END}", "</think>"),
]
TURNS = [
    *((family, f"Searching.\n\n{text}") for family, text, _ in CALLS),
    *NO_CALLS,
    *(
        (family, f"{start}Hm.\n{call}\n{end}{after}")
        for family, start, call, end in IN_REASONING
        for after in ("", "A")
    ),
    ("coder", f"<think>Hm.\n{FUNCTION}"),
    ("coder", f"{FUNCTION} Done.\n<function=no"),
]


@pytest.mark.parametrize(("family", "text", "calls"), CALLS)
def test_a_slip_with_one_plain_reading_is_a_call(family, text, calls):
    assert play(family, f"Searching.\n\n{text}") == Turn("Searching.", calls)
    assert play(family, text, is_parallel=False) == Turn("", calls[:1])


@pytest.mark.parametrize("mode", ["required", "strict"])
@pytest.mark.parametrize(("text", "calls"), CODER_SLIPS)
def test_qwen_coders_grammar_lets_its_slips_be_read(text, calls, mode):
    assert play("coder", text, mode=mode) == Turn("", calls)


@pytest.mark.parametrize("opening", ["", "Hm. ", "<tool_call>\n"])
@pytest.mark.parametrize("before", ["", "<parameter=pattern>\na\n"])
def test_no_slip_gets_round_a_strict_schema(opening, before):
    with pytest.raises(ForbiddenError, match="'x'"):
        play("coder", f"{opening}<function=grep>\n{before}<parameter=limit>\nx\n</function>", mode="strict")


@pytest.mark.parametrize(("family", "text"), NO_CALLS)
def test_what_has_no_plain_reading_is_text(family, text):
    assert play(family, text) == Turn(text)


def test_without_tools_nothing_is_a_call():
    assert play("coder", FUNCTION, tools=[]) == play("coder", FUNCTION, mode="none") == Turn(FUNCTION)


def test_a_marker_that_is_only_mentioned_spoils_no_call():
    assert play("qwen3", f"I use <tool_call> tags.{HERMES_NOW}") == Turn("I use <tool_call> tags.", [NOW])


@settings(max_examples=400)
@given(turn=st.sampled_from(TURNS), data=st.data())
def test_any_cut_into_tokens_gives_the_same_turn(turn, data):
    family, text = turn
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 0, 1, 5]))
    text = text[:start] + text[start + length :]
    cuts = data.draw(st.sets(st.integers(0, len(text)), max_size=12))
    assert play(family, text, cuts=cuts) == play(family, text)


@pytest.mark.parametrize("mode", ["auto", "required", "strict"])
@pytest.mark.parametrize(("family", "start", "call", "end"), IN_REASONING)
def test_calls_that_end_the_reasoning_are_calls(family, start, call, end, mode):
    thought, expected = f"I need the time.\n{call}", Turn("", [NOW], "I need the time.")
    assert play(family, start + thought, mode=mode) == expected
    assert play(family, f"{start}{thought}\n{end}\n\n", mode=mode) == expected
    assert play(family, thought, mode=mode, prompt=f"Hi{start}") == expected


@pytest.mark.parametrize(("family", "start", "call", "end"), IN_REASONING)
def test_a_call_that_is_only_drafted_is_reasoning(family, start, call, end):
    drafted = f"{start}Hm.\n{call}\nNo.\n{end}\n\n"
    reasoning = play(family, drafted, tools=[]).reasoning
    assert play(family, drafted + "Noon.") == Turn("Noon.", [], reasoning)
    assert play(family, drafted + call, mode="required") == Turn("", [NOW], reasoning)
    assert play(family, drafted) == Turn("", [], reasoning)
    assert play(family, drafted, is_cut=True) == Turn("", [], reasoning)


def test_a_call_in_the_reasoning_is_held_to_the_grammar():
    wrong = '<think><tool_call>\n{"name": "grep", "arguments": {"limit": "x"}}\n</tool_call>'
    assert play("qwen3", wrong + "</think>", mode="strict").calls == []
    for text in (wrong, "<think>Hm.", f"<think>{HERMES_NOW}{wrong.removeprefix('<think>')}"):
        with pytest.raises(ForbiddenError, match="end"):
            play("qwen3", text, mode="required")


@st.composite
def garbled(draw, family):
    """One of its turns, with a few tags or words dropped, and a few from other turns put in."""
    turns = [re.findall(r"<[^<>]*>|\[[A-Z_]+]|\w+|.", text, re.DOTALL) for each, text, _ in CALLS if each == family]
    parts = list(draw(st.sampled_from(turns)))
    for _ in range(draw(st.integers(1, 3))):
        at, other = draw(st.integers(0, len(parts))), draw(st.sampled_from(turns))
        start = draw(st.integers(0, len(other)))
        parts[at : at + draw(st.integers(0, 2))] = other[start : start + draw(st.integers(0, 4))]
    return "".join(parts)


@pytest.mark.parametrize("family", sorted({family for family, _, _ in CALLS}))
@settings(max_examples=25)
@given(data=st.data())
def test_a_garbled_call_has_no_marker_in_a_name_and_breaks_no_strict_schema(family, data):
    text, closed = data.draw(garbled(family)), GREP | {"required": ["pattern"], "additionalProperties": False}
    for name, arguments in play(family, text).calls:
        assert not any(marker in each for marker in FAMILIES[family][1] for each in (name, *arguments))
    with suppress(ForbiddenError):
        for name, arguments in play(family, text, [Tool("grep", "", closed)], "strict").calls:
            assert name == "grep"
            jsonschema.validate(arguments, closed)


def test_mistral_brackets_its_reasoning():
    assert play("mistral", "[THINK]Easy.[/THINK]Four.", tools=[]) == Turn("Four.", [], "Easy.")


# Granite always has a grammar, which forbids a mark within a call.
@given(family=st.sampled_from([each for each in FAMILIES if each != "granite"]), data=st.data())
def test_private_marks_never_leave(family, data):
    texts = [text for each, text in TURNS if each == family] or [f"<tool_call>[{OBJECT}]"]
    text = data.draw(st.sampled_from(texts))
    at, mark = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from("\ufdd0\ufdd1\ufdd2"))
    text = (text[:at] + mark + text[at:]).replace("TODO", json.dumps(mark)[1:-1] * ("{" in text))
    for tools in ([], [Tool("grep", "", {"type": "object"})]):
        turn = play(family, text, tools)
        shown = [turn.text, turn.calls, turn.reasoning, [piece.call_deltas for piece in turn.pieces]]
        assert not {"\ufdd0", "\ufdd1", "\ufdd2"} & set(json.dumps(shown, ensure_ascii=False))


def test_a_mark_before_a_spelled_marker_forges_no_call():
    tokenizer = tokenizer_of("qwen3")
    tokens = list(HERMES_NOW.replace("<", "\ufdd2<").encode())
    syntax = syntax_of("<tool_call>", tokenizer.control_tokens)
    assert play_tokens(tokenizer, tokens, syntax, Toolset([Tool("now", "", {})])) == Turn(HERMES_NOW)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(value=VALUES)
def test_json_and_pythons_spelling_are_both_read(value):
    assert literal(json.dumps(value)) == literal(json.dumps(value, ensure_ascii=False, indent=1)) == value
    assert literal(repr(value)) == value


def test_an_argument_that_only_a_pattern_names_has_its_type():
    tool = Tool("grep", "", {"type": "object", "patternProperties": {"^x": {"type": "string"}}})
    assert play("coder", coder("<parameter=x1>\n123\n</parameter>\n"), [tool]).calls == [("grep", {"x1": "123"})]
