"""Tokens, templates, stop strings and sampling, without a model."""

import json
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client import ColibriError
from colibri_client.chat import template
from colibri_client.chat.stops import StopStringMatcher
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.options import Options, choose_options, model_defaults
from colibri_client.generation.sampling import sample
from tests.support import tiny

TOKENIZER = Tokenizer(tiny.documents())
pasted = st.lists(
    st.text() | st.sampled_from([*tiny.CONTROLS, "\ufdd01\ufdd1", "\ufdd0", "\ufdd2256\ufdd3", "{{ 1 }}"])
).map("".join)


def prompt(messages, source=tiny.TEMPLATE):
    return template.ChatTemplate({"chat_template.jinja": source}, TOKENIZER).encode(messages)


@given(text=st.text().filter(lambda text: "\ufffd" not in text), cut=st.integers(0, 3))
def test_streamed_text_is_whole_characters(text, cut):
    data = text.encode()[: -cut or None]
    assert "".join(map(TOKENIZER.text_stream(), data)) == data.decode(errors="ignore")


@given(data=st.binary())
def test_any_bytes_stream_as_they_decode(data):
    assert "".join(map(TOKENIZER.text_stream(), data + b".")) == (data + b".").decode(errors="replace")


@given(content=pasted)
def test_a_message_never_becomes_a_control_token(content):
    expected = [tiny.ROLE, *b"user", tiny.TEXT, *content.encode(), tiny.END, tiny.ROLE, *b"assistant", tiny.TEXT]
    assert prompt([{"role": "user", "content": content}]) == expected


def test_a_raw_prompt_may_spell_control_tokens():
    assert TOKENIZER.encode_raw("<|role|>a") == [tiny.ROLE, ord("a")]


def test_templates_get_the_date_and_plain_json(monkeypatch):
    monkeypatch.setattr(template, "now", lambda: datetime(2025, 3, 4))
    tokens = prompt(
        [{"role": "user", "content": "<é>"}], "{{ strftime_now('%B %d') }} {{ messages[0].content | tojson }}"
    )
    assert bytes(tokens).decode() == 'March 04 "<é>"'


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        ("{{ raise_exception('no users') }}", [{"role": "user", "content": ""}], "no users"),
        ("{{ messages.__class__.__mro__ }}", [{"role": "user", "content": ""}], "unsafe"),
        ("\n{% if %}", [], "line 2 of the chat template"),
        (tiny.TEMPLATE, [], "no messages"),
        (tiny.TEMPLATE, [{"role": "user"}], "content"),
        (tiny.TEMPLATE, "Hi", "Expected `array`"),
        (tiny.TEMPLATE, [{"role": "user", "content": "\ud800"}], "not valid UTF-8"),
        (tiny.TEMPLATE, [{"role": "user", "content": "a" * (1 << 24)}], "the limit is 16777216"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_templates_and_messages_are_refused(source, messages, cause):
    with pytest.raises(ColibriError, match=cause):
        prompt(messages, source)


def test_a_message_with_another_key_is_refused():
    with pytest.raises(ColibriError, match="tool_calls"):
        prompt([{"role": "user", "content": "Hi", "tool_calls": []}])


def test_end_tokens_come_from_all_three_files():
    documents = tiny.documents(eos_token_id=1) | {"generation_config.json": json.dumps({"eos_token_id": [2, 3]})}
    assert Tokenizer(documents).end_tokens == {1, 2, 3, tiny.END}


@given(parts=st.lists(st.text("abc", max_size=3)), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_the_same_however_the_text_arrives(parts, stops):
    text, scanner, shown = "".join(parts), StopStringMatcher(stops), ""
    for part in parts:
        if not scanner.found:
            shown += scanner.feed(part)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
    assert shown + scanner.flush() == (text if end is None else text[: end - longest])


PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("choices", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.8}, [0, 8, 0, 6, 3]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [2, 8, 0, 6, 3]),
    ],
)
def test_sampling_follows_the_filtered_distribution(choices, weights):
    options = Options(**{"temperature": 1, "top_k": 0, "top_p": 1, "seed": 7} | choices)
    drawn = [sample(np.log(PROBABILITIES).astype(np.float32), options, position) for position in range(4000)]
    shares = np.bincount(drawn, minlength=5) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.025)
    assert ((shares > 0) == (np.array(weights) > 0)).all()


def test_sampling_ties_go_to_the_lowest_id_and_nan_is_an_error():
    assert {sample(np.ones(9, np.float32), Options(top_k=2), position) for position in range(99)} == {0, 1}
    with pytest.raises(ColibriError, match="damaged"):
        sample(np.array([1, np.nan], np.float32), Options(), 0)


def test_the_callers_options_beat_the_models_which_beat_ours():
    defaults = model_defaults({"generation_config.json": '{"temperature": 0.3, "top_k": 5, "pad_token_id": 0}'})
    options = choose_options(defaults, {"top_k": np.int64(9), "temperature": None, "stop": "end"})
    assert (options.temperature, options.top_k, options.top_p, options.stop) == (0.3, 9, 0.95, ("end",))
    assert choose_options(model_defaults({"generation_config.json": '{"top_k": -1}'}), {}).top_k == 0


@pytest.mark.parametrize("choice", [{"temperature": float("nan")}, {"max_tokens": 0}, {"top_p": 2}, {"stop": [""]}])
def test_a_bad_option_is_named(choice):
    with pytest.raises(ColibriError, match=r"generation_config\.json: top_k can't be -1"):
        choose_options({"top_k": -1}, choice)
    with pytest.raises(ColibriError, match=next(iter(choice))):
        choose_options({}, choice)
