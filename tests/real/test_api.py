"""Granite through the official SDKs, and through agent frameworks at their defaults."""

import json
from contextlib import closing

import agents
import jsonschema
import ollama
import pydantic_ai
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
    with closing(Server(pulled, "granite", "--system=You are a helpful assistant.", "--temperature=0")) as server:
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


def test_a_tool_call_goes_there_and_back_with_responses(server):
    request = {"model": "granite", "tools": [{"type": "function", **WEATHER, "parameters": CITY}]}
    with server.openai.responses.stream(input=QUESTION, **request) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = server.openai.responses.create(input=[result], previous_response_id=first.id, **request)
    assert ("17" in second.output_text, second.usage.input_tokens_details.cached_tokens > 0) == (True, True)


def test_a_tool_call_goes_there_and_back_with_ollama(server):
    client = ollama.Client(server.url)
    first = client.chat("granite:latest", user(QUESTION), tools=TOOLS).message
    [call] = first.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
    history = [*user(QUESTION), first, {"role": "tool", "tool_name": "get_weather", "content": RESULT}]
    assert "17" in client.chat("granite", history, tools=TOOLS).message.content


def with_openai_agents(tool):
    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI
    agent = agents.Agent(name="Assistant", model="granite", tools=[agents.function_tool(tool)])
    return agents.Runner.run_sync(agent, QUESTION).final_output


def with_pydantic_ai(tool):
    return pydantic_ai.Agent("openai:granite", tools=[tool]).run_sync(QUESTION).output


@pytest.mark.parametrize("run_agent", [with_openai_agents, with_pydantic_ai])
def test_a_framework_runs_a_tool_through_the_responses_api(server, monkeypatch, run_agent):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        cities.append(city)
        return RESULT

    before = server.metric("colibri_requests_total", route="/v1/responses")
    assert ("17" in run_agent(get_weather), cities) == (True, ["Paris"])
    assert server.metric("colibri_requests_total", route="/v1/responses") == before + 2


def test_a_middle_is_asked_for_with_the_models_own_tokens(server, granite):
    prefix, suffix = "def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"
    prompt = AutoTokenizer.from_pretrained(granite).encode(f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>")
    expected = server.openai.completions.create(model="granite", prompt=prompt).choices[0].text
    filled = server.http.post("/infill", json={"input_prefix": prefix, "input_suffix": suffix, "n_predict": 16}).json()
    assert (filled["tokens_evaluated"], filled["content"]) == (len(prompt), expected)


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
