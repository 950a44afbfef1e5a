"""Anthropic's protocol, through its own SDK."""

import anthropic
import pytest

from tests.api.test_openai import CALLS, END, PROPERTIES, REFUSING
from tests.support.api import user

TOOLS = [{"name": "weather", "input_schema": {"properties": PROPERTIES}}, {"name": "ring", "input_schema": {}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def summary(message):
    blocks = [getattr(x, x.type) if x.type != "tool_use" else (x.name, x.input) for x in message.content]
    return blocks, message.stop_reason


def both_ways(server, script, **options):
    server.script(script)
    options = {"model": "agent", "max_tokens": 300, "messages": user()} | options
    whole = server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert (summary(streamed), streamed.stop_sequence) == (summary(whole), whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return streamed


def test_reasoning_text_and_calls_are_blocks(server):
    message = both_ways(server, f"Hm é</think>Wait.{CALLS}{END}", tools=TOOLS, thinking=THINKING)
    calls = [("weather", {"zip": "12345", "days": 10, "units": ["°C"]}), ("ring", {})]
    assert summary(message) == (["Hm é", "Wait.", *calls], "tool_use")
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "ok"} for block in message.content[2:]]
    history = [*user(), {"role": "assistant", "content": message.content}, *user(results)]
    assert summary(both_ways(server, f"Done{END}", tools=TOOLS, messages=history)) == (["Done"], "end_turn")


def test_arguments_stream_as_they_are_written(server):
    server.script(f'<tool_call>{{"name": "weather", "arguments": {{"zip": "abc"}}}}</tool_call>{END}')
    events = server.anthropic.messages.create(model="", max_tokens=99, messages=user(), tools=TOOLS, stream=True)
    parts = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert parts == ['{"zip": "', "a", "b", "c", '"}']


def test_each_ending_has_its_reason(server):
    stopped = both_ways(server, "one, two", stop_sequences=["x", ", t"])
    assert (summary(stopped), stopped.stop_sequence) == ((["one"], "stop_sequence"), ", t")
    assert summary(both_ways(server, "one", max_tokens=2)) == (["on"], "max_tokens")
    assert summary(both_ways(server, END)) == ([], "end_turn")


def test_choice_and_format_are_enforced(server):
    for choice in ({"type": "tool", "name": "ring"}, {"type": "any", "disable_parallel_tool_use": True}):
        assert summary(both_ways(server, REFUSING, tools=TOOLS[1:], tool_choice=choice)) == ([("ring", {})], "tool_use")
    wanted = {"format": {"type": "json_schema", "schema": {"const": [1, 2]}}}
    assert summary(both_ways(server, REFUSING, output_config=wanted)) == (["[1, 2]"], "end_turn")


def test_it_shares_prompts_with_the_other_protocol(server):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": "s" * 99}]
    call = {"type": "tool_use", "id": "1", "name": "ring", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "rang"}]}
    thought = {"type": "thinking", "thinking": "So", "signature": ""}
    messages = [
        *user(),
        {"role": "assistant", "content": [thought, call]},
        *user([result, {"type": "text", "text": "Go"}]),
    ]
    function = {"id": "1", "function": {"name": "ring", "arguments": '{"a": 1}'}}
    total = server.chat(
        [
            {"role": "system", "content": "s" * 99},
            *user(),
            {"role": "assistant", "reasoning_content": "So", "tool_calls": [function]},
            {"role": "tool", "tool_call_id": "1", "content": "rang"},
            *user("Go"),
        ],
        max_tokens=1,
    ).usage.prompt_tokens
    request = {"model": "agent", "system": system, "messages": messages}
    usage = server.anthropic.messages.create(max_tokens=1, **request).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, total - 1)
    assert server.anthropic.messages.count_tokens(**request).input_tokens == total
    begun = request | {"messages": [*messages, {"role": "assistant", "content": "<think>"}]}
    assert server.anthropic.messages.count_tokens(**begun).input_tokens == total + len("<think>")


def test_errors_have_its_shape(server):
    assert [model.id for model in server.anthropic.models.list()] == ["agent", "small"]
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    for changes, kind, cause in (
        ({"messages": user([image])}, "invalid_request_error", "text-only"),
        ({"messages": user("x" * 3000)}, "invalid_request_error", "prompt is too long: .*3018.*2048"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "built-in"),
        ({"model": "claude"}, "not_found_error", "no model is named"),
    ):
        with pytest.raises(anthropic.APIStatusError, match=cause) as refusal:
            server.anthropic.messages.create(**{"model": "agent", "max_tokens": 1, "messages": user()} | changes)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


def test_messages_of_one_role_are_one_turn_and_a_failed_tool_says_so(server):
    def tokens(messages, **more):
        return server.anthropic.messages.count_tokens(model="agent", messages=messages, **more).input_tokens

    said = [{"role": "assistant", "content": text} for text in ("c", "d", "c\nd")]
    assert tokens([*user("a"), *user("b"), *said[:2]]) == tokens([*user("a\nb"), said[2]])
    assert tokens(user(), system="x-anthropic-billing-header: cch=1;\nBe brief") == tokens(user(), system="Be brief")
    results = [user([{"type": "tool_result", "tool_use_id": "1", "is_error": is_error}]) for is_error in (True, False)]
    assert tokens(results[0]) - tokens(results[1]) == len("Error: ")


def test_a_begun_answer_goes_on_as_text(server):
    begun = [*user(), {"role": "assistant", "content": "{"}]
    assert summary(both_ways(server, f"<think>a{END}", messages=begun)) == (["<think>a"], "end_turn")
    with pytest.raises(anthropic.BadRequestError, match="can't be begun"):
        both_ways(server, "", messages=begun, output_config={"format": {"type": "json_schema", "schema": {}}})


def test_a_stop_string_after_a_call_is_not_the_reason(server):
    message = both_ways(server, f"{CALLS}one, two", tools=TOOLS, stop_sequences=[","])
    assert (message.stop_reason, message.stop_sequence) == ("tool_use", None)
