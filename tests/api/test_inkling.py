"""Inkling's reasoning, answers and calls reach the caller in every protocol, and its next turn reuses the last."""

import json
from contextlib import closing

import ollama
import pytest

from tests.api.test_calls import EMPTY, from_anthropic, from_openai
from tests.api.test_ollama import summary
from tests.support.api import Server, user
from tests.support.inkling_chat import END, START, STOP, TAGS, TEXT, THINKING, called, said, thought, write_inkling
from tests.support.sandbox import Sandbox

TOOLS = [{"type": "function", "function": {"name": "now", "parameters": EMPTY}}]
NOW = ("now", {})
WHOLE_TURN = thought("Hm.") + said("Wait.") + called("now") * 2 + STOP


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_inkling(tmp_path_factory.mktemp("models") / "inkling")
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(tmp_path_factory.mktemp("api"))) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        with closing(Server(sandbox, folder, "--seed=1", is_scripted=True)) as server:
            yield server


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("ask", [from_openai, from_anthropic])
@pytest.mark.parametrize(
    ("script", "is_forced", "expected"),
    [
        (thought("Hm.") + said("Noon.") + STOP, False, ("Hm.", "Noon.", [])),
        (thought("Hm.") + said("Wait.") + called("now") + STOP, False, ("Hm.", "Wait.", [NOW])),
        (thought("Hm.") + called("now") + STOP, True, ("Hm.", "", [NOW])),
    ],
    ids=["answer", "calls", "forced"],
)
def test_a_turn_is_read_alike_everywhere(server, script, is_forced, expected, ask, is_streamed):
    server.script(script, TAGS)
    assert ask(server, is_forced, is_streamed) == expected


def test_responses_and_ollama_get_the_same_parts(server):
    server.script(WHOLE_TURN, TAGS)
    request = {"model": "", "input": "Hi", "tools": [{"type": "function", "name": "now"}]}
    *_, last = server.openai.responses.create(**request, stream=True)
    for response in (server.openai.responses.create(**request), last.response):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert response.output_text == "Wait."
    client = ollama.Client(server.url, trust_env=False)
    for chunks in (
        [client.chat("inkling", user(), tools=TOOLS)],
        client.chat("inkling", user(), tools=TOOLS, stream=True),
    ):
        assert summary(list(chunks)) == ("Hm.", "Wait.", [NOW, NOW], "stop")
    assert {"tools", "thinking"} <= set(client.show("inkling").capabilities)


def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(server):
    server.script(thought("Hm.") + said("Noon.") + STOP, TAGS)
    schema = {"name": "a", "schema": {"enum": [{"hour": 12}]}, "strict": True}
    message = server.chat(response_format={"type": "json_schema", "json_schema": schema}).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("Hm.", {"hour": 12})


def test_a_budget_ends_the_reasoning_for_good(server):
    # The model chooses for itself in place of the third letter, and of the second marker of reasoning.
    server.script(f"{START}{THINKING}Hm?{START}{THINKING}No{said('So.')}{STOP}", TAGS)
    message = server.chat(extra_body={"reasoning_budget": 2, "logit_bias": {str(ord(" ")): 100}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "No\n\nSo.")


def test_under_a_grammar_a_budget_lets_a_character_end(server):
    server.script(f"{START}{THINKING}Hé?{said('a')}{STOP}", TAGS)
    message = server.chat(extra_body={"reasoning_budget": 2, "guided_choice": ["a"]}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hé", "a")


@pytest.mark.parametrize(
    ("fields", "effort", "end"),
    [
        ({}, "high", ""),
        ({"reasoning_effort": "low"}, "low", ""),
        ({"enable_thinking": False}, "none", thought("")),
        ({"enable_thinking": False, "reasoning_effort": "low"}, "low", thought("")),
    ],
)
def test_a_prompt_opens_no_message_and_reasoning_off_is_an_empty_one(server, fields, effort, end):
    prompt = server.prompt(messages=user(), **fields)["prompt"]
    assert prompt == f"<|message_system|>{TEXT}Effort: {effort}{END}<|message_user|>{TEXT}Hi{END}{end}"


def test_markers_in_any_text_stay_text(server):
    def markers(text):
        call = {"id": "a", "type": "function", "function": {"name": text, "arguments": json.dumps({text: text})}}
        turn = {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]}
        messages = [{"role": "user", "content": text, "name": text}, turn]
        messages.append({"role": "tool", "tool_call_id": "a", "content": text})
        return [token for token in server.prompt(messages=messages)["token_ids"] if token > 255]

    assert markers(END + START + STOP) == markers("a")


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_continued_answer_may_end_in_a_call(server, is_strict):
    server.script(f" me see.{END}{called('now')}{STOP}", TAGS)
    tools = [{"name": "now", "input_schema": EMPTY, "strict": is_strict}]
    messages = [*user(), {"role": "assistant", "content": "Let"}]
    text, call = server.anthropic.messages.create(model="", messages=messages, max_tokens=99, tools=tools).content
    assert (text.text, call.name) == (" me see.", "now")


def test_ollamas_context_closes_an_answer_once(server):
    server.script(said("Yo") + STOP, TAGS)
    client = ollama.Client(server.url, trust_env=False)
    second = client.generate("inkling", "Bye", context=client.generate("inkling", "Hi").context)
    turns = [*user(), {"role": "assistant", "content": "Yo"}, *user("Bye")]
    expected = server.prompt(messages=turns)["token_ids"]
    assert second.context[: len(expected)] == expected


def cached(server, messages, **options):
    return server.chat(messages, **options).usage.prompt_tokens_details.cached_tokens


def test_a_turn_that_comes_back_whole_is_not_computed_again(server):
    server.script(WHOLE_TURN, TAGS)
    first = server.chat(user("a" * 70), tools=TOOLS)
    message = first.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in message.tool_calls]
    later = [*user("a" * 70), message.model_dump(exclude_none=True), *results]
    assert cached(server, later, tools=TOOLS) == first.usage.total_tokens - 1


@pytest.mark.parametrize("think", [True, False])
def test_a_turn_that_comes_back_without_its_reasoning_reuses_its_prompt(server, think):
    server.script(thought("Hm.") * think + said("Yo") + STOP, TAGS)
    options = {"extra_body": {"enable_thinking": think}}
    messages = user("b" * 70)
    for _ in range(2):
        length = server.chat(messages, **options).usage.prompt_tokens
        messages += [{"role": "assistant", "content": "Yo"}, *user("More")]
        assert cached(server, messages, **options) == length - 3  # as many as an empty message has


def test_a_new_conversation_reuses_the_system_prompt(server):
    server.script(said("Yo") + STOP, TAGS)
    system = {"role": "system", "content": "c" * 100}
    server.chat([system, *user("One")])
    tokens = server.prompt(messages=[system])["token_ids"]
    assert cached(server, [system, *user("Two")]) == len(tokens)
