"""gpt-oss's reasoning, answers and calls reach the caller in both protocols, and grammars hold it to its format."""

import json
from contextlib import closing

import pytest

from tests.api.test_calls import EMPTY, from_anthropic, from_openai
from tests.support import tiny
from tests.support.api import Server, tokenizer_with, user
from tests.support.sandbox import Sandbox

TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"]
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{{ tools | tojson if tools }}<|end|>"
    "{% for message in messages %}{% if message.tool_calls %}"
    "{% if message.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ message.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ message.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>"
NOW = [("now", {})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("models") / "oss", **tiny.GPT_OSS | {"vocab_size": 272})
    tokenizer_with(TAGS).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(tmp_path_factory.mktemp("api"))) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        with closing(Server(sandbox, folder, "--seed=1", is_scripted=True)) as server:
            yield server


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("ask", [from_openai, from_anthropic])
@pytest.mark.parametrize(
    ("script", "is_forced", "expected"),
    [
        (f"{THOUGHT}{FINAL}Noon.<|return|>", False, ("Hm.", "Noon.", [])),
        (THOUGHT + CALL, False, ("Hm.", "", NOW)),
        (THOUGHT + CALL, True, ("Hm.", "", NOW)),
        (f"{THOUGHT} to=functions.now<|channel|>commentary json<|message|>{{}}<|call|>", True, ("Hm.", "", NOW)),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", True, ("", "Wait.", NOW)),
        ("<|channel|>analysis to=now code<|message|><|call|>", False, ("", "", NOW)),
        (f"{THOUGHT}{THOUGHT}{FINAL}So.<|return|>", False, ("Hm.\n\nHm.", "So.", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}So.<|return|>", False, ("Hm.", "So.", [])),
        (CALL.replace("{}", "soon"), False, ("", "soon", [])),
        ("Mount to=/mnt.<|return|>", False, ("", "Mount to=/mnt.", [])),
        (f"Wait.{NEXT}{FINAL}So.<|return|>", False, ("", "Wait.\n\nSo.", [])),
        (f"<|channel|>analysis Hm.{NEXT}<|channel|>final So.<|return|>", False, ("Hm.", "So.", [])),
        (CALL.replace("<|message|>", ""), False, ("", "", NOW)),
    ],
)
def test_a_turn_is_read_alike_everywhere(server, script, is_forced, expected, ask, is_streamed):
    server.script(script, TAGS)
    assert ask(server, is_forced, is_streamed) == expected


def test_arguments_stream_as_they_are_written(server):
    server.script(THOUGHT + CALL.replace("{}", '{"zone": "a bc"}'), TAGS)
    chunks = server.chat(tools=[{"type": "function", "function": {"name": "now"}}], stream=True)
    parts = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert parts == ['{"zone": "a b', "c", '"}']


def test_a_forced_call_comes_though_the_model_would_answer(server):
    server.script(f"{THOUGHT}<|channel|>commentary to=functions.never<|message|>[]<|return|>", TAGS)
    assert from_openai(server, is_forced=True, is_streamed=False) == ("Hm.", "", NOW)


def test_a_schema_holds_the_final_message_and_leaves_the_reasoning_free(server):
    server.script(f"{THOUGHT}{FINAL}Noon.<|return|>", TAGS)
    schema = {"name": "a", "schema": {"enum": [{"hour": 12}]}, "strict": True}
    message = server.chat(response_format={"type": "json_schema", "json_schema": schema}).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("Hm.", {"hour": 12})


def test_no_call_comes_when_none_is_allowed(server):
    server.script(THOUGHT + CALL, TAGS)
    tools = [{"type": "function", "function": {"name": "now", "parameters": EMPTY}}]
    message = server.chat(tools=tools, tool_choice="none", max_tokens=60).choices[0].message
    assert (message.reasoning_content, message.tool_calls) == ("Hm.", None)


def test_a_budget_ends_the_reasoning(server):
    server.script(f"<|channel|>analysis<|message|>Hm?<|start|>assistant{FINAL}So.<|return|>", TAGS)
    message = server.chat(extra_body={"reasoning_budget": 2}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "So.")


@pytest.mark.parametrize(
    ("effort", "shown"), [("high", "high"), ("xhigh", "high"), ("minimal", "low"), ("none", "low")]
)
def test_an_effort_is_one_that_the_model_knows(server, effort, shown):
    prompt = server.prompt(messages=user(), reasoning_effort=effort)["prompt"]
    assert f"Reasoning: {shown}<" in prompt
    assert prompt.endswith(f"analysis<|message|>{NEXT}") == (effort == "none")


@pytest.mark.parametrize("is_one_message", [True, False])
def test_each_call_is_followed_by_its_own_result_and_reasoning_goes_back(server, is_one_message):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    turns = (
        [turn] if is_one_message else [turn | {"tool_calls": calls[:1]}, {"role": "assistant", "tool_calls": calls[1:]}]
    )
    prompt = server.prompt(messages=[*user(), *turns, *results])["prompt"]
    call = " to=functions.%s<|channel|>commentary json<|message|>{}<|call|><|start|>tool<|message|>%s" + NEXT
    assert prompt.endswith(f"analysis<|message|>Hm.\n\nWait.{NEXT}" + call % ("a", "A") + call % ("b", "B"))
