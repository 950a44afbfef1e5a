"""OpenAI's Responses API, through its SDK. Every event and response is checked against the SDK's own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from colibri_client.api.errors import ApiError
from colibri_client.api.responses.store import ResponseStore
from tests.api.test_openai import CALLS, END, REFUSING
from tests.api.test_openai import TOOLS as CHAT_TOOLS
from tests.support.api import user

TOOLS = [{"type": "function", "strict": False, "parameters": {}} | each["function"] for each in CHAT_TOOLS]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
THINKING = {"reasoning": {"effort": "low"}}


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def events_of(server, **body):
    reply = server.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body).raise_for_status()
    frames = [frame.split("\n") for frame in reply.text.split("\n\n") if frame.startswith("event:")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def summary(response):
    def one(item):
        if item.type in ("message", "reasoning"):
            return item.type, item.content[0].text
        return item.name, item.input if item.type == "custom_tool_call" else json.loads(item.arguments)

    return [one(item) for item in response.output]


def both_ways(server, script, **options):
    server.script(script)
    options = {"model": "agent", "input": "Hi"} | options
    whole = Response.model_validate_json(server.openai.responses.with_raw_response.create(**options).text)
    with server.openai.responses.stream(**options) as stream:
        *_, last = stream
    assert (summary(last.response), last.response.status) == (summary(whole), whole.status)
    return whole


def prompt_tokens(server, **options):
    return server.openai.responses.create(model="agent", max_output_tokens=1, **options).usage.input_tokens


def test_reasoning_text_and_calls_are_items(server):
    response = both_ways(server, f"Hm é</think>Wait.{CALLS}{END}", tools=TOOLS, **THINKING)
    calls = [("weather", {"zip": "12345", "days": 10, "units": ["°C"]}), ("ring", {})]
    assert summary(response) == [("reasoning", "Hm é"), ("message", "Wait."), *calls]
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 5)
    assert summary(both_ways(server, END)) == [("message", "")]


def test_events_come_in_order_with_the_arguments_as_they_are_written(server):
    server.script(f"H</think>W{call_of('weather', zip='ab')}{END}")
    events = events_of(server, tools=TOOLS, **THINKING)

    def text_item(kind):
        within = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *within, "output_item.done"]

    arguments = ["function_call_arguments.delta"] * 4 + ["function_call_arguments.done"]
    items = [
        *text_item("reasoning_text"),
        *text_item("output_text"),
        "output_item.added",
        *arguments,
        "output_item.done",
    ]
    assert [event.type.removeprefix("response.") for event in events] == ["created", "in_progress", *items, "completed"]
    assert [event.delta for event in events if hasattr(event, "delta")] == ["H", "W", '{"zip": "', "a", "b", '"}']
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output


@pytest.mark.parametrize("tool", [TOOLS[0], PATCH])
def test_a_call_that_is_cut_off_is_never_done(server, tool):
    argument = "zip" if tool is TOOLS[0] else "input"
    server.script(call_of(tool["name"], **{argument: "a" * 30}))
    events = events_of(server, tools=[tool], max_output_tokens=60)
    assert any(event.type.endswith(".delta") for event in events)
    assert not any(event.type.endswith(".done") for event in events)
    response = events[-1].response
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert response.output == []


@pytest.mark.parametrize("argument", ["input", "patch"])
def test_a_custom_tool_gets_plain_text(server, argument):
    text = '*** Begin\n+"é"\\\n'
    assert summary(both_ways(server, call_of("patch", **{argument: text}) + END, tools=[PATCH])) == [("patch", text)]
    deltas = [event.delta for event in events_of(server, tools=[PATCH]) if hasattr(event, "delta")]
    assert ("".join(deltas), len(deltas) > 1) == (text, argument == "input")


def test_a_custom_tools_regular_expression_is_enforced(server):
    tool = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "7{4}"}}
    choice = {"type": "custom", "name": "pin"}
    assert summary(both_ways(server, REFUSING, tools=[tool], tool_choice=choice)) == [("pin", "7777")]


def test_a_request_of_codexs_shape_goes_round(server):
    tools = [{"type": "namespace", "name": "bell", "description": "Bells", "tools": TOOLS[1:]}, {"type": "web_search"}]
    request = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"], **THINKING}
    history = [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "A"}]}, *user()]
    thought, call = both_ways(server, f"Hm</think>{call_of('bell__ring')}{END}", input=history, **request).output
    assert (call.namespace, call.name) == ("bell", "ring")
    without_text = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    history += [without_text, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "B"}]
    called = {"function": {"name": "bell__ring", "arguments": "{}"}}
    turn = {"role": "assistant", "reasoning": "Hm", "tool_calls": [called]}
    messages = [{"role": "system", "content": "A"}, *user(), turn, {"role": "tool", "content": "B"}]
    renamed = {"function": CHAT_TOOLS[1]["function"] | {"name": "bell__ring"}}
    as_chat = server.prompt(messages=messages, tools=[renamed], think=True)
    assert prompt_tokens(server, input=history, **request) == len(as_chat["token_ids"])


def test_choice_and_format_are_enforced(server):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ring"}]}
    allowed["tools"].append({"type": "web_search"})
    named = {"type": "function", "name": "ring"}
    for choice in (named, allowed):
        response = both_ways(server, REFUSING, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert summary(response) == [("ring", {})]

    class Answer(pydantic.BaseModel):
        sure: bool

    server.script(f'{{"sure": true}} or not{END}')
    assert server.openai.responses.parse(model="", input="Hi", text_format=Answer).output_parsed == Answer(sure=True)


def test_a_stored_response_is_gone_on_from(server):
    first = both_ways(server, f"One{END}", input="a" * 70, instructions="Only now")
    second = both_ways(server, f"Two{END}", input="b", previous_response_id=first.id)
    turns = zip(["user", "assistant"] * 3, ["a" * 70, "One", "b", "Two", "c"], strict=False)
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = len(server.prompt(messages=messages)["token_ids"])
    assert prompt_tokens(server, input="c", previous_response_id=second.id) == expected
    messages[3] = {"type": "item_reference", "id": second.output[0].id}
    assert prompt_tokens(server, input=messages) == expected
    assert server.openai.responses.retrieve(second.id).to_dict() == second.to_dict()
    server.openai.responses.delete(first.id)
    assert prompt_tokens(server, input="c", previous_response_id=second.id) == expected
    for gone in (first, both_ways(server, END, store=False)):
        with pytest.raises(openai.BadRequestError, match="is not stored") as refusal:
            prompt_tokens(server, input="c", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            server.openai.responses.retrieve(gone.id)


def test_a_key_has_responses_of_its_own(serve, agent):
    server = serve(agent, "--api-key=other", key="mine")
    response = server.openai.responses.create(model="", input="Hi", max_output_tokens=1)
    assert prompt_tokens(server, input="c", previous_response_id=response.id)
    other = server.openai.with_options(api_key="other").responses
    for attempt in (
        lambda: other.retrieve(response.id),
        lambda: other.delete(response.id),
        lambda: other.create(model="", input="c", previous_response_id=response.id),
        lambda: other.create(model="", input=[{"id": response.output[0].id}]),
    ):
        with pytest.raises(openai.APIStatusError, match="is not stored"):
            attempt()


def test_a_stored_conversation_keeps_no_files_and_has_a_limit():
    store = ResponseStore()
    result = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_file", "file_data": "x"}]}
    [kept] = store.conversation("", None, [result])
    assert kept["output"][0]["text"].startswith("[Content of type input_file was left out")
    store.add("", [], {"id": "a", "output": [{"id": "item", "text": "x" * (24 << 20)}]})
    assert len(store.conversation("", "a", [{"id": "item"}])) == 2
    with pytest.raises(ApiError, match="over the limit of 64"):
        store.conversation("", "a", [{"id": "item"}] * 2)


def test_a_full_store_drops_what_was_used_longest_ago():
    store = ResponseStore(max_bytes=2600)
    for name in "abc":
        store.add("", user("x" * 1000), {"id": name, "output": [{"id": f"item {name}"}]})
        store.response("", "a")
    assert store.conversation("", "c", [{"id": "item a"}]) == [*user("x" * 1000), {"id": "item c"}, {"id": "item a"}]
    with pytest.raises(ApiError, match="'item b' is not stored"):
        store.conversation("", None, [{"id": "item b"}])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": user([{"type": "input_image", "image_url": "AAAA"}])}, "text-only"),
        ({"input": []}, "no messages"),
        ({"input": [{"type": "computer_call"}]}, "input[0]: an item of type 'computer_call'"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "call_id"),
        ({"messages": user()}, "Use input"),
        ({"tools": [{"type": "file_search"}]}, "built-in tool 'file_search'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "previous_response_id"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "several choices"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, body, cause):
    response = server.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
