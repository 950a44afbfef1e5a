"""A call's arguments stream as they are written, and add up to what the whole call has."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_client.chat import inkling
from colibri_client.chat.messages import Tool
from colibri_client.chat.tokenizer import DSML
from colibri_client.chat.tools.invoke import Dsml, DsmlV4, MiniMax
from colibri_client.chat.tools.json_calls import Kimi
from tests.client.test_slips import BEGIN, CALLS, END, NO_CALLS, SEPARATOR, garbled
from tests.support.turns import play

STRING = {"type": "string"}
PROPERTIES = {"path": STRING, "mode": {"type": ["integer", "string"]}, "lines": {"type": "array"}, "text": STRING}
WRITE = Tool("write", "", {"type": "object", "properties": PROPERTIES})


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def in_gemma(value):
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def spelled(family, arguments):
    whole, pairs = json.dumps({"name": "write", "arguments": arguments}), arguments.items()
    parameters = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in pairs)
    markup = "".join(f"<arg_key>{key}</arg_key><arg_value>{bare(value)}</arg_value>" for key, value in pairs)
    members = ",".join(f"{key}:{in_gemma(value)}" for key, value in pairs)
    invoke = "".join(f'<parameter name="{key}">{bare(value)}</parameter>\n' for key, value in pairs)
    dsml = "".join(
        f'<{DSML}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">{bare(value)}</{DSML}parameter>\n'
        for key, value in pairs
    )
    compact = json.dumps({"name": "write", "args": arguments}, separators=(",", ":"))
    return {
        "inkling": f"{inkling.START}write{inkling.CALL}{compact}{inkling.END}",
        "deepseek-4": f'{DsmlV4.opening}\n<{DSML}invoke name="write">\n{dsml}</{DSML}invoke>\n{DsmlV4.closing}',
        "minimax": f'{MiniMax.opening}\n<invoke name="write">\n{invoke}</invoke>\n{MiniMax.closing}',
        "deepseek-3.2": f'{Dsml.opening}\n<{DSML}invoke name="write">\n{dsml}</{DSML}invoke>\n{Dsml.closing}',
        "kimi": f"{Kimi.opening}functions.write:0{Kimi.inner[0]}{json.dumps(arguments)}{Kimi.closing}",
        "qwen3": f"<tool_call>\n{whole}\n</tool_call>",
        "coder": f"<tool_call>\n<function=write>\n{parameters}</function>\n</tool_call>",
        "glm-5": f"<tool_call>write{markup}</tool_call>",
        "gemma": f"<|tool_call>call:write{{{members}}}<tool_call|>",
        "mixtral": f"[TOOL_CALLS][{whole}]",
        "mistral": f"[TOOL_CALLS]write[ARGS]{json.dumps(arguments)}",
        "deepseek-3.1": f"{BEGIN}write{SEPARATOR}{json.dumps(arguments, ensure_ascii=False)}{END}",
    }[family]


SYNTAXES = ["qwen3", "coder", "glm-5", "gemma", "mixtral", "mistral", "deepseek-3.1", "deepseek-3.2", "minimax", "kimi"]
SYNTAXES += ["deepseek-4", "inkling"]


def streamed(turn):
    """The complete calls, and the arguments of the others."""
    complete, incomplete, arguments = [], [], None
    for delta in (delta for piece in turn.pieces for delta in piece.deltas()):
        if not hasattr(delta, "arguments"):
            assert arguments is None, "text came within a call"
            continue
        assert delta.is_first == (arguments is None)
        arguments = (arguments or "") + delta.arguments
        if delta.ending == "complete":
            complete.append((delta.name, json.loads(arguments)))
        elif delta.ending:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
            incomplete.append(arguments)
        arguments = None if delta.ending else arguments
    assert arguments is None
    return complete, incomplete


@pytest.mark.parametrize("family", SYNTAXES)
@pytest.mark.parametrize("name", ["text", "lines"])
def test_a_file_arrives_while_it_is_written(family, name):
    text = '<p class="a">\\ é 🙂</p>\n' * 8
    arguments = {"path": "a.html", "mode": 644, name: text if name == "text" else text.splitlines()}
    turn = play(family, spelled(family, arguments), [WRITE])
    assert streamed(turn) == ([("write", arguments)], [])
    assert max(len(delta.arguments) for piece in turn.pieces for delta in piece.call_deltas) < 30


TEXTS = st.lists(st.sampled_from([*"a1 \n\t\\\"'<>{}[],é🙂x", "null", "</p", "\\u", "\\x4"]), max_size=8).map("".join)


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", SYNTAXES)
@settings(max_examples=30)
@given(arguments=st.fixed_dictionaries({"mode": TEXTS, "lines": st.lists(TEXTS, max_size=2), "text": TEXTS}))
def test_any_well_formed_call_streams_to_its_end(family, arguments):
    turn = play(family, spelled(family, arguments), [WRITE])
    assert len(turn.calls) == 1
    assert streamed(turn) == (turn.calls, [])


@pytest.mark.parametrize(("family", "text", "calls"), CALLS)
def test_a_slip_streams_as_it_is_read(family, text, calls):
    assert streamed(play(family, text)) == (calls, [])


@pytest.mark.parametrize(("family", "text"), NO_CALLS)
def test_what_turns_out_to_be_text_is_never_complete(family, text):
    assert streamed(play(family, text))[0] == []


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", sorted({family for family, _, _ in CALLS}))
@settings(max_examples=20)
@given(data=st.data(), is_cut=st.booleans())
def test_only_whole_calls_add_up_to_json(family, data, is_cut):
    turn = play(family, data.draw(garbled(family)), is_cut=is_cut)
    assert streamed(turn)[0] == turn.calls


def test_a_call_that_is_read_otherwise_in_the_end_is_sent_again():
    turn = play("qwen3", '<tool_call>{"name": "grep", "arguments": {"pattern": "a", "pattern": "b"}}</tool_call>')
    assert streamed(turn) == ([("grep", {"pattern": "b"})], ['{"pattern": "a'])
