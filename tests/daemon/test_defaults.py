"""`colibrid set`."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import KEYS, parse_value
from tests.kv.helpers import chat, conversation
from tests.support.api import Server, user, write_agent


def stored(sandbox, model, *pairs):
    return json.loads(sandbox.colibrid("set", model, *pairs, "--json").stdout)["defaults"]


def test_pairs_are_stored_shown_and_cleared(sandbox, small):
    sandbox.colibrid("add", small)
    assert "has no stored defaults" in sandbox.colibrid("set", "small").stderr
    pairs = ["temperature=.2", "top-k=7", "think=off", "system=It's a=b,\n蜂鸟 ", "stop=A", "stop=no more"]
    expected = {"temperature": 0.2, "top_k": 7, "think": False, "system": "It's a=b,\n蜂鸟 ", "stop": ["A", "no more"]}
    assert stored(sandbox, "small", *pairs) == expected
    shown = shlex.split(sandbox.colibrid("set", small).stdout)
    assert stored(sandbox, "small", "system=", "stop=", "think=", "top_k=0") == {"temperature": 0.2, "top_k": 0}
    assert stored(sandbox, "small", *shown) == expected


def test_a_bad_pair_changes_nothing(sandbox, small):
    sandbox.colibrid("add", small)
    for pair, problem in {
        "temperature=hot": "temperature can't be 'hot'. Expected float",
        "top_p=nan": "top_p can't be 'nan'",
        "think=maybe": "Expected true or false",
        "warmth=1": "The keys are system, think",
        "seed=2": "more than once",
        "temperature": "is not KEY=VALUE",
    }.items():
        assert problem in sandbox.colibrid("set", "small", "seed=1", pair, code=2).stderr
    assert "the limit of small is" in sandbox.colibrid("set", "small", "seed=1", "context=999999", code=1).stderr
    assert "no model is named" in sandbox.colibrid("set", "large", "seed=1", code=1).stderr
    assert stored(sandbox, "small") == {}


@given(st.sampled_from(KEYS), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_text_is_a_value_or_a_clear_error(key, text):
    try:
        value = parse_value(key, text)
    except ColibriError as error:
        assert str(error).startswith(f"{key} can't be")  # noqa: PT017
    else:
        assert key == "stop" or value is None or parse_value(key, str(value)) == value


@pytest.mark.slow
def test_they_outlive_a_daemon_and_its_index_and_go_with_their_name(sandbox, small):
    for name in ("a", "b"):
        sandbox.colibrid("add", small, "--name", name)
    sandbox.colibrid("set", "a", "seed=5")
    sandbox.colibrid("add", small, "--name=a")
    sandbox.colibrid("stop")
    (sandbox.home / "state/index/data.mdb").write_bytes(b"damaged" * 5000)
    assert (stored(sandbox, "a"), stored(sandbox, "b")) == ({"seed": 5}, {})
    assert "rebuilt from its backup" in sandbox.log.read_text()
    sandbox.colibrid("rm", "a")
    sandbox.colibrid("add", small, "--name=a")
    assert stored(sandbox, "a") == {}


def test_a_flag_beats_them_and_they_beat_the_generation_config(sandbox, tmp_path):
    model = write_agent(tmp_path / "m")
    (model / "generation_config.json").write_text('{"temperature": 50}')
    flags = ("m", "Hi", "--ignore-eos", "--max-tokens=6", "--system=Be brief.", "--think")
    sandbox.colibrid("add", model)
    greedy = sandbox.answer(*flags, "--temperature=0")["token_ids"]
    hot = sandbox.answer(*flags, "--seed=1")["token_ids"]
    sandbox.colibrid("set", "m", "temperature=0", "max_tokens=6", "system=Be brief.", "think=true", "context=64")
    assert sandbox.answer("m", "Hi", "--ignore-eos", "--seed=1")["token_ids"] == greedy != hot
    assert sandbox.answer(*flags, "--seed=1", "--temperature=50")["token_ids"] == hot
    shown = sandbox.client("run", "m", "Hi", "--show-prompt", "--system=Other.", "--no-think").stdout
    assert "Other." in shown
    assert "brief" not in shown
    assert "<think>" not in shown
    assert "the context holds 64" in sandbox.client("run", "m", "x" * 80, code=1).stderr
    assert sandbox.answer("m", "x" * 80, "--context=200")["prompt_tokens"] > 80
    chat(sandbox, ["Hi"], "m", "--session=a")
    assert b"Be brief." in bytes(token for token in conversation("a")["token_ids"] if token < 256)


def test_a_loaded_model_sees_a_change_at_its_next_answer(sandbox, small):
    def answer(**options):
        return [token for piece in model.chat(user(), temperature=0, **options) for token in piece.token_ids]

    with colibri_client.load(small) as model:
        plain = answer(max_tokens=3)
        sandbox.colibrid("set", "small", "max_tokens=2")
        assert (answer(), answer(max_tokens=3)) == (plain[:2], plain)
        sandbox.colibrid("set", "small", "context=30", f"system={'x' * 30}")
        with pytest.raises(ColibriError, match="the context holds 30"):
            answer()


@pytest.mark.slow
def test_a_request_beats_the_servers_flag_which_beats_them(sandbox, small):
    def answer(server, **fields):
        found = server.openai.chat.completions.create(
            model="small", messages=user(), extra_body={"ignore_eos": True}, **fields
        )
        return found.usage.completion_tokens

    sandbox.colibrid("add", small)
    sandbox.colibrid("set", "small", "max_tokens=2", "temperature=0")
    assert answer(Server(sandbox)) == 2
    flagged = Server(sandbox, "--max-tokens=3")
    assert (answer(flagged), answer(flagged, max_tokens=4)) == (3, 4)
