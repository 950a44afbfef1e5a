"""Calls that a model writes imperfectly reach the caller in both protocols, whole and streamed."""

import json

import anthropic
import openai
import pytest

from tests.support.api import user

CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
EMPTY = {"type": "object", "properties": {}}


def from_openai(server, is_forced, is_streamed):
    tools = [{"type": "function", "function": {"name": "now", "parameters": EMPTY}}]
    request = {"model": "", "messages": user(), "tools": tools, "tool_choice": "required" if is_forced else "auto"}
    if is_streamed:
        choices = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**request, stream=True)]
        parts = [each.delta for each in choices]
    else:
        choices = server.openai.chat.completions.create(**request).choices
        parts = [choices[0].message]
    reasoning = "".join(getattr(each, "reasoning_content", None) or "" for each in parts)
    calls = [(call.function.name, json.loads(call.function.arguments)) for x in parts for call in x.tool_calls or []]
    assert choices[-1].finish_reason == ("tool_calls" if calls else "stop")
    return reasoning, "".join(each.content or "" for each in parts), calls


def from_anthropic(server, is_forced, is_streamed):
    request = {"model": "", "messages": user(), "max_tokens": 200, "tools": [{"name": "now", "input_schema": EMPTY}]}
    request["tool_choice"] = {"type": "any" if is_forced else "auto"}
    if is_streamed:
        with server.anthropic.messages.stream(**request) as stream:
            message = stream.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    blocks = {each.type: each for each in message.content}
    assert [each.type for each in message.content] == [x for x in ("thinking", "text", "tool_use") if x in blocks]
    calls = [(each.name, each.input) for each in message.content if each.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return getattr(blocks.get("thinking"), "thinking", ""), getattr(blocks.get("text"), "text", ""), calls


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("ask", [from_openai, from_anthropic])
@pytest.mark.parametrize(
    ("script", "is_forced", "expected"),
    [
        (f"<think>\nHm.\n{CALL}", True, ("Hm.", "", [("now", {})])),
        (f"\n<think>Hm.\n{CALL}\n</think>", False, ("Hm.", "", [("now", {})])),
        (f"<think>{CALL}\nNo.\n</think>\n\nNo\ufdd2on.", False, (f"{CALL}\nNo.\n", "Noon.", [])),
        ("Wait.<tool_call><tool_call>{'name': 'now'}", False, ("", "Wait.", [("now", {})])),
    ],
    ids=["forced", "closed", "drafted", "slips"],
)
def test_a_turn_is_read_alike_everywhere(server, script, is_forced, expected, ask, is_streamed):
    server.script(script + "<|end|>")
    assert ask(server, is_forced, is_streamed) == expected


def test_a_stream_fails_before_anyone_can_run_half_a_call(server):
    broken = '<tool_call>{"name": "now", "arguments": {"zone": "a b", "form": "say("hi") now"}}</tool_call>'
    server.script(f"{broken}{CALL}<|end|>")
    for ask, failure in [(from_openai, openai.APIError), (from_anthropic, anthropic.APIStatusError)]:
        assert ask(server, is_forced=False, is_streamed=False) == ("", broken, [("now", {})])
        with pytest.raises(failure, match="wrote it wrongly"):
            ask(server, is_forced=False, is_streamed=True)
    request = {"model": "", "input": "Hi", "tools": [{"type": "function", "name": "now"}]}
    assert [item.type for item in server.openai.responses.create(**request).output] == ["message", "function_call"]
    *_, last = server.openai.responses.create(**request, stream=True)
    assert (last.type, "wrote it wrongly" in last.response.error.message) == ("response.failed", True)
