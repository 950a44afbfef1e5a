"""ollama's routes, through its SDK."""

import ollama
import pytest

from tests.api.test_openai import CALLS, END, REFUSING, TOOLS
from tests.support.api import user


@pytest.fixture
def client(server):
    return ollama.Client(server.url, trust_env=False)


def summary(chunks):
    messages = [chunk.message for chunk in chunks]
    calls = [(call.function.name, call.function.arguments) for each in messages for call in each.tool_calls or []]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    text = "".join(each.content for each in messages)
    return "".join(each.thinking or "" for each in messages), text, calls, chunks[-1].done_reason


def both_ways(client, messages=None, **options):
    whole = summary([client.chat("agent:latest", messages or user(), **options)])
    assert summary(list(client.chat("agent", messages or user(), stream=True, **options))) == whole
    return whole


def test_a_chat_has_reasoning_text_and_calls(server, client):
    server.script(f"Hm é</think>Wait.{CALLS}{END}")
    calls = [("weather", {"zip": "12345", "days": 10, "units": ["°C"]}), ("ring", {})]
    assert both_ways(client, tools=TOOLS, think=True) == ("Hm é", "Wait.", calls, "stop")


def test_it_streams_unless_told_not_to(server):
    server.script(f"ab{END}")
    reply = server.http.post("/api/generate", json={"model": "agent", "prompt": "Hi"})
    *parts, last = map(ollama.GenerateResponse.model_validate_json, reply.text.splitlines())
    assert (reply.headers["content-type"], [each.response for each in parts]) == ("application/x-ndjson", ["a", "b"])
    assert (last.done, last.eval_count) == (True, 3)
    assert last.prompt_eval_count == len(server.prompt(messages=user())["token_ids"])


def test_options_and_formats_are_honoured(server, client):
    server.script("one, two")
    assert both_ways(client, options={"num_predict": 2.0, "num_ctx": 4, "mirostat": 0, "repeat_last_n": 64})[1:] == (
        "on",
        [],
        "length",
    )
    assert both_ways(client, options={"stop": [","], "num_predict": -2})[1] == "one"
    server.script(REFUSING)
    assert both_ways(client, format={"const": [1, 2]})[1] == "[1, 2]"
    server.script("")
    sampled = client.chat("agent", user(), options={"seed": 7, "temperature": 2, "top_k": 9, "num_predict": 9})
    same = server.chat(seed=7, temperature=2, max_tokens=9, extra_body={"top_k": 9})
    assert sampled.message.content == same.choices[0].message.content


def test_generate_uses_the_template_unless_it_is_raw(server, client):
    def prompt_tokens(**options):
        return client.generate("agent", "Hi", options={"num_predict": 1}, **options).prompt_eval_count

    with_system = server.prompt(messages=[{"role": "system", "content": "Be brief"}, *user()])
    assert (prompt_tokens(system="Be brief"), prompt_tokens(raw=True)) == (len(with_system["token_ids"]), 2)


def test_generate_goes_on_from_its_context(server, client):
    server.script(f"One{END}")
    first = client.generate("agent", "a", system="Be brief")
    *_, second = client.generate("agent", "b", system="Be brief", context=first.context, stream=True)
    turns = zip(["system", "user", "assistant", "user"], ["Be brief", "a", "One", "b"], strict=True)
    as_chat = server.prompt(messages=[{"role": role, "content": text} for role, text in turns])
    assert second.context == [*as_chat["token_ids"], *b"One"]


def test_results_are_paired_with_calls_that_have_no_ids(serve, agent, sandbox, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "<tool_call>{{ raise_exception(messages | map(attribute='tool_call_id') | join) }}"
    )
    sandbox.colibrid("add", agent, "--chat-template", tmp_path / "t.jinja")
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a")]
    results = [{"role": "tool", "content": "1", "tool_name": "b"}, *[{"role": "tool", "content": "2"}] * 2]
    with pytest.raises(ollama.ResponseError, match="call_1_1call_1_0call_1_2"):
        ollama.Client(serve("agent").url).chat("agent", [*user(), {"role": "assistant", "tool_calls": calls}, *results])


def test_a_request_with_no_prompt_loads_the_model_or_lets_it_go(serve, sandbox, agent):
    client = ollama.Client(serve(agent).url)
    assert client.generate("agent", keep_alive=0).done_reason == "unload"
    sandbox.unload("agent")
    assert client.show("agent").capabilities == ["completion", "tools", "thinking"]
    assert client.generate("agent", keep_alive=0).done_reason == "unload"
    assert client.ps().models == []
    assert client.generate("agent").done_reason == client.chat("agent", keep_alive="1h").done_reason == "load"
    assert [(each.name, each.context_length) for each in client.ps().models] == [("agent:latest", 2048)]


def test_models_are_listed_and_described(server, client):
    assert [each.model for each in client.list().models] == ["agent:latest", "small:latest"]
    shown = client.show("small:latest")
    context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
    assert (shown.capabilities, context) == (["completion"], server.openai.models.retrieve("small").context_length)
    assert "<|role|>" in shown.template
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) > (0, 6, 4)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "absent:latest"}, 404, "absent"),
        ({"options": {"mirostat": 2}}, 400, "mirostat"),
        ({"options": {"temperature": -1}}, 400, "temperature"),
        ({"context": [9999]}, 400, "9999"),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"images": [b"AAAA"]}, 400, "text-only"),
        ({"raw": True, "system": "Be brief"}, 400, "system"),
        ({"suffix": "x"}, 400, "no tokens for filling in the middle"),
    ],
)
def test_a_refusal_has_ollamas_shape(client, options, status, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as refusal:
        list(client.generate(**{"model": "agent", "prompt": "Hi", "stream": True} | options))
    assert (refusal.value.status_code, type(refusal.value.error)) == (status, str)
