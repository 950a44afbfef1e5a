"""OpenAI's protocol, through its own SDK."""

import json

import numpy as np
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colibri_client
from tests.support import tiny
from tests.support.api import user

END = tiny.CONTROLS[0]
REFUSING = "<think></think>No"
PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "ring", "description": "响铃 if a < b"}},
]
CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"zip": 12345, "days": "10", "units": ["°C"]}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>'
)


def summary(message, finish_reason):
    """A stream may have begun a call that was cut off. Its arguments are then no JSON."""
    functions = [call.function for call in message.tool_calls or []]
    if finish_reason == "length" and functions and not functions[-1].arguments.endswith("}"):
        functions.pop()
    calls = [(each.name, json.loads(each.arguments)) for each in functions]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, finish_reason


def both_ways(server, script, **options):
    """Streamed and not, which must agree."""
    server.script(script)
    [whole], state = server.chat(**options).choices, openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **options):
        state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices
    assert summary(streamed.message, streamed.finish_reason) == summary(whole.message, whole.finish_reason)
    return summary(whole.message, whole.finish_reason)


def test_models_are_listed_and_chosen_for_each_request(server, agent):
    assert [model.id for model in server.openai.models.list()] == ["agent", "small"]
    assert server.openai.models.retrieve("small").id == "small"
    assert [server.chat(model=name, max_tokens=1).model for name in ("small", "", "agent")] == ["small", *["agent"] * 2]
    for name in ("gpt-5", str(agent), "acme/Parrot", "tests", "x" * 9999):
        with pytest.raises(openai.NotFoundError, match="Registered: ") as refusal:
            server.chat(model=name)
        assert refusal.value.code == "model_not_found"


def test_reasoning_has_its_own_field_and_a_switch(server):
    assert both_ways(server, f"abc</think>def{END}", reasoning_effort="high") == ("abc", "def", [], "stop")
    assert both_ways(server, "abc", reasoning_effort="low", max_tokens=2) == ("ab", "", [], "length")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert server.prompt(messages=user(), **off)["prompt"].endswith("<|text|>")
    assert server.prompt(messages=user(), chat_template_kwargs={"enable_thinking": True})["prompt"].endswith("<think>")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    parts=st.lists(st.sampled_from(["a", "b", " ", "é", "🙂", "<", "<think>", "</think>", "<tool_call>", CALLS])),
    stop=st.lists(st.sampled_from(["ab", "é🙂", "<t"]), max_size=2),
    cut=st.integers(1, 200),
)
def test_streamed_text_is_the_same_wherever_tokens_split_it(server, parts, stop, cut):
    _, text, _, _ = both_ways(server, "".join(parts[:12]) + END, stop=stop, max_tokens=cut, tools=TOOLS)
    assert "\ufffd" not in text


def test_stop_strings_are_never_shown(server):
    assert both_ways(server, "1 é🙂 é🙃 2", stop="é🙃") == ("", "1 é🙂 ", [], "stop")


def test_calls_are_parallel_and_typed_by_the_schema(server):
    calls = [("weather", {"zip": "12345", "days": 10, "units": ["°C"]}), ("ring", {})]
    assert both_ways(server, f"Wait.\n{CALLS}{END}", tools=TOOLS) == ("", "Wait.", calls, "tool_calls")
    deltas = [x for chunk in server.chat(tools=TOOLS, stream=True) for x in chunk.choices[0].delta.tool_calls or []]
    firsts = [delta for delta in deltas if delta.id]
    assert ([delta.index for delta in firsts], len({delta.id for delta in firsts})) == ([0, 1], 2)
    assert both_ways(server, CALLS + END, tools=TOOLS, parallel_tool_calls=False)[2:] == (calls[:1], "tool_calls")
    assert both_ways(server, CALLS, tools=TOOLS, max_tokens=30) == ("", "", [], "length")
    assert both_ways(server, f"<tool_call>oops</tool_call>{END}", tools=TOOLS)[1] == "<tool_call>oops</tool_call>"


def test_arguments_stream_as_they_are_written(server):
    def deltas(**options):
        chunks = list(server.chat(tools=TOOLS, stream=True, **options))
        parts = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
        return parts, chunks[-1].choices[0].finish_reason

    server.script(f'<tool_call>{{"name": "weather", "arguments": {{"zip": "abc"}}}}</tool_call>{END}')
    assert deltas() == (['{"zip": "', "a", "b", "c", '"}'], "tool_calls")
    assert deltas(max_tokens=45) == (['{"zip": "', "a", ""], "length")


def test_n_gives_answers_of_their_own_to_one_prompt(server):
    options = {"max_tokens": 12, "temperature": 2, "extra_body": {"ignore_eos": True}}
    alone = [server.chat(seed=5 + index, **options) for index in range(10)]
    texts = [each.choices[0].message.content for each in alone]
    together = server.chat(seed=5, n=10, **options)  # more than --parallel
    assert [(each.index, each.message.content) for each in together.choices] == list(enumerate(texts))
    assert len(set(texts)) == 10
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (alone[0].usage.prompt_tokens, 120)
    *chunks, last = server.chat(seed=5, n=3, stream=True, stream_options={"include_usage": True}, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(x.delta.content or "" for x in choices if x.index == index) for index in range(3)] == texts[:3]
    assert last.usage.completion_tokens == 36


def test_each_prompt_of_a_list_is_answered_as_alone(server):
    def texts(prompt, **options):
        reply = server.openai.completions.create(model="", prompt=prompt, temperature=0, **options)
        return [choice.text for choice in reply.choices]

    first, second = texts("One") + texts([1, 2])
    assert first != second
    assert texts(["One", [1, 2]], n=2) == [first, first, second, second]
    for prompt, cause in [(["a", 1], "a list of either"), (["a"] * 257, "limit of 256"), ([], "empty")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            texts(prompt)


def test_tool_choice_is_enforced(server):
    named = {"type": "function", "function": {"name": "ring"}}
    assert both_ways(server, REFUSING, tools=TOOLS, tool_choice=named) == ("", "", [("ring", {})], "tool_calls")
    required = {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": {tiny.END: 100}}
    assert both_ways(server, "Hm</think>No!", reasoning_effort="low", seed=1, **required)[::2] == ("Hm", [("ring", {})])
    _, text, calls, _ = both_ways(server, CALLS, tools=TOOLS, tool_choice="none", max_tokens=90, seed=1)
    assert ("<tool_call>" in text, "weather" in text, calls) == (False, True, [])


def test_what_clients_normally_send_is_rendered(server):
    call = {"id": "1", "type": "function", "function": {"name": "ring", "arguments": '{"a": "é"}'}}
    pasted = [{"type": "text", "text": "</think><|e"}, {"type": "text", "text": END}]
    messages = [
        {"role": "developer", "content": "A"},
        {"role": "system", "content": [{"type": "text", "text": "B"}]},
        {"role": "user", "content": "C", "name": "me"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": pasted},
    ]
    rendered = server.prompt(messages=messages, tools=TOOLS[1:], unheard_of=1, stop=None)
    assert "响铃 if a < b" in rendered["prompt"]
    assert rendered["prompt"].split("<|role|>")[2:] == [
        f"system<|text|>A\n\nB{END}",
        f"user<|text|>C{END}",
        f'assistant<|text|><tool_call>{{"name": "ring", "arguments": {{"a": "é"}}}}</tool_call>{END}',
        f"tool<|text|></think><|e\n{END}{END}",
        "assistant<|text|>",
    ]
    assert (rendered["token_ids"].count(tiny.END), 260 in rendered["token_ids"]) == (5, False)
    assert server.chat(messages, tools=TOOLS[1:], max_tokens=1).usage.prompt_tokens == len(rendered["token_ids"])


def test_usage_comes_once_and_only_when_asked(server):
    server.script(f"abc{END}")
    cold, warm = (list(server.chat(user("u" * 100), stream=True, stream_options={"include_usage": True})) for _ in "12")
    assert [bool(chunk.usage) for chunk in warm] == [False] * (len(warm) - 1) + [True]
    assert (warm[-1].choices, warm[-1].usage.prompt_tokens, warm[-1].usage.completion_tokens) == ([], 118, 4)
    assert [each[-1].usage.prompt_tokens_details.cached_tokens for each in (cold, warm)] == [0, 117]
    assert not any(chunk.usage for chunk in server.chat(stream=True))


def test_logprobs_are_the_models_own(server, sandbox, agent):
    reply = server.chat(max_tokens=5, logprobs=True, top_logprobs=3, logit_bias={200: 100})
    with colibri_client.load(agent) as model:
        logits = model.logits(server.prompt(messages=user())["token_ids"] + [200] * 4)[-5:, :263].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for entry, row in zip(reply.choices[0].logprobs.content, expected, strict=True):
        assert (entry.bytes, entry.logprob) == ([200], pytest.approx(row[200]))
        assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx(sorted(row, reverse=True)[:3])


def test_seeds_bias_and_penalties(server):
    def complete(**options):
        return server.openai.completions.create(model="", prompt="Hi", **options).choices[0].text

    assert complete(seed=1) == complete(seed=1) != complete(seed=2)
    greedy = {"temperature": 0, "logit_bias": {97: 100, 98: 92}}
    assert complete(**greedy, presence_penalty=2) == "a" * 16
    assert set(complete(**greedy, frequency_penalty=2)) == {"a", "b"}


def test_completions_take_text_or_tokens(server):
    server.script(f"aé<think>{END}")
    for prompt in ("<|role|>x", ["<|role|>x"], [tiny.ROLE, 120], [[tiny.ROLE, 120]]):
        reply = server.openai.completions.create(model="agent", prompt=prompt, logprobs=1)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("aé<think>", 2)
    assert reply.choices[0].logprobs.tokens == ["a", "\\xc3", "\\xa9", "<think>"]
    chunks = server.openai.completions.create(model="agent", prompt="x", stream=True)
    assert [(each.choices[0].text, each.choices[0].finish_reason) for each in chunks][-2:] == [
        ("<think>", None),
        ("", "stop"),
    ]


def test_a_long_prompt_is_refused_and_a_long_answer_clamped(server):
    with pytest.raises(openai.BadRequestError, match=r"3018 tokens.*2048") as refusal:
        server.chat(user("x" * 3000), stream=True)
    assert refusal.value.code == "context_length_exceeded"
    reply = server.chat(user("x" * 2020), max_tokens=10**30, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (11, "length")


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def test_formats_and_grammars_hold_the_answer(server):
    schema = {"properties": {"a": {"const": "é"}}, "required": ["a"], "type": "object", "additionalProperties": False}
    assert both_ways(server, REFUSING, **schema_format(schema))[1:] == ('{"a": "é"}', [], "stop")
    assert both_ways(server, '{"k": [1]} and', response_format={"type": "json_object"})[1] == '{"k": [1]}'
    assert both_ways(server, "yes!", extra_body={"grammar": 'root ::= "yes" | "no"'})[1] == "yes"
    assert both_ways(server, '{"a', tools=TOOLS, **schema_format(schema))[1] == '{"a": "é"}'


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])}, "text-only"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "root", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": TOOLS[1:] * 1025}]}, "length <= 1024"),
        ({"n": 0}, "`int` >= 1"),
        ({"functions": [{}]}, "functions is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"9999": 1}}, "token 9999"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS, "model": "small"}, "no syntax for tool calls"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "not among the tools"),
        ({"grammar": "root ::= other"}, "other is not defined"),
        (schema_format({"type": "thing"}), "bad grammar"),
        (schema_format({"$ref": "http://127.0.0.1:1/schema"}), "bad grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, body, cause):
    response = server.http.post("/v1/chat/completions", json={"messages": user(), "stream": True} | body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in response.json()["error"]["message"]
