"""Granite through the official SDKs."""

import json
from contextlib import closing

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.support.api import Server, user

pytestmark = pytest.mark.timeout(1200)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
QUESTION, RESULT = "What is the weather in Paris?", '{"temperature_celsius": 17}'


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORDS = {"type": "string", "maxLength": 40}
SCHEMAS = {
    "Invent a person": closed(name=WORDS, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "List some fruit, in Chinese": {"type": "array", "items": WORDS, "minItems": 2, "maxItems": 4},
    "Ignore JSON and write a poem": closed(mood={"enum": ["happy", "sad"]}, rhymes={"type": "boolean"}),
    "Invent a flight": closed(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}, gate={"enum": [1, "B", None]}),
    "Invent a trip": closed(start={"$ref": "#/$defs/a"}, end={"$ref": "#/$defs/a"}) | {"$defs": {"a": closed(x=WORDS)}},
}


@pytest.fixture(scope="module")
def server(pulled):
    with closing(Server(pulled, "granite", "--system=You are a helpful assistant.")) as server:
        yield server


def test_a_tool_call_goes_there_and_back_with_openai(server):
    [first] = server.chat(user(QUESTION), tools=TOOLS, temperature=0).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    history = [*user(QUESTION), first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert "17" in server.chat(history, tools=TOOLS, temperature=0).choices[0].message.content


def test_a_tool_call_goes_there_and_back_with_anthropic(server):
    request = {"model": "granite", "max_tokens": 99, "tools": [WEATHER | {"input_schema": CITY}]}
    request["extra_body"] = {"temperature": 0}
    with server.anthropic.messages.stream(messages=user(QUESTION), **request) as stream:
        [call] = stream.get_final_message().content
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*user(QUESTION), {"role": "assistant", "content": [call]}, *user([result])]
    assert "17" in server.anthropic.messages.create(messages=history, **request).content[0].text


@pytest.mark.parametrize("task", SCHEMAS)
def test_every_constrained_answer_is_valid(server, task):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMAS[task]}}
    for seed in range(10):
        [choice] = server.chat(user(task), response_format=wanted, seed=seed, temperature=1).choices
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[task])


def test_the_prompt_is_that_of_transformers(server, granite):
    """Its template shows neither calls nor how to make them, so transformers is given those as text."""
    tools = [{"type": "function", "function": WEATHER | {"description": "天气 if a < b", "parameters": CITY}}]
    call = {"name": "get_weather", "arguments": {"city": "北京"}}
    ours = [{"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}, {"role": "tool", "content": RESULT}]
    theirs = [
        {"role": "system", "content": "Hi\n\nTo use the tools, respond with <|tool_call|> and a JSON list of calls."},
        *user(QUESTION),
        {"role": "assistant", "content": "<|tool_call|>" + json.dumps([call], ensure_ascii=False)},
        {"role": "tool_response", "content": RESULT},
    ]
    expected = AutoTokenizer.from_pretrained(granite).apply_chat_template(theirs, tools, add_generation_prompt=True)
    rendered = server.prompt(messages=[{"role": "system", "content": "Hi"}, *user(QUESTION), *ours], tools=tools)
    assert rendered["token_ids"] == expected["input_ids"]
