"""A field that would change the answer is honoured or refused, in whichever server's spelling it comes."""

import json

import pytest

from tests.api.test_openai import END, REFUSING, both_ways
from tests.support.api import user

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
SCHEMA = {"const": {"ok": True}}
HELD = json.dumps(SCHEMA["const"])


def answer(server, route, **fields):
    reply = server.http.post(route, json={"messages": user(), "max_tokens": 40} | fields)
    assert reply.status_code == 200, reply.text
    return (
        reply.json()["content"][-1]["text"] if route == MESSAGES else reply.json()["choices"][0]["message"]["content"]
    )


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_every_spelling_of_a_constraint_is_enforced(server, route):
    server.script(REFUSING)
    for fields, expected in [
        ({"json_schema": SCHEMA}, HELD),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, HELD),
        ({"structured_outputs": {"json": SCHEMA}}, HELD),
        ({"structured_outputs": {"choice": ["Yes"]}}, "Yes"),
        ({"guided_json": json.dumps(SCHEMA)}, HELD),
        ({"guided_choice": ["Yes"]}, "Yes"),
        ({"guided_regex": "Y{3}"}, "YYY"),
        ({"guided_grammar": 'root ::= "Yes"'}, "Yes"),
        ({"regex": "Y{3}"}, "YYY"),
        ({"ebnf": 'root ::= "Yes"'}, "Yes"),
        ({"format": SCHEMA, "guided_json": SCHEMA}, HELD),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, HELD),
    ]:
        assert answer(server, route, **fields) == expected, fields


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_what_we_lack_is_refused_by_name_unless_it_is_idle(server, route):
    for name, value in {"typical_p": 0.5, "mirostat": 2, "min_tokens": 3, "options": {"seed": 1}, "regex": "("}.items():
        reply = server.http.post(route, json={"messages": user(), name: value})
        assert (reply.status_code, name in reply.json()["error"]["message"]) == (400, True)
    for name, value in {"structured_outputs": {"ebnf": "a"}, "text": {"format": {"type": "json_object"}}}.items():
        assert name in server.http.post(route, json={"messages": user(), name: value}).json()["error"]["message"]
    both = server.http.post(route, json={"messages": user(), "regex": "a", "format": "json"})
    assert "regex or format, not both" in both.text
    server.script(f"Hi{END}")
    assert answer(server, route, typical_p=1.0, mirostat=0, mirostat_tau=5, repeat_last_n=64, user="me") == "Hi"


def test_a_field_of_the_other_protocol_is_not_passed_over(server):
    assert server.http.post(CHAT, json={"messages": user(), "system": "Be brief"}).status_code == 400
    server.script("one, two")
    assert answer(server, CHAT, stop_sequences=[","]) == answer(server, MESSAGES, stop=",") == "one"


def test_unknown_fields_and_routes_are_logged(server):
    for _ in range(2):
        server.chat(max_tokens=1, extra_body={"never\nheard": 1})
    server.http.post("/v1/nowhere")
    assert server.log.read_text().count(r"'never\nheard'") == 1
    assert "'/v1/nowhere': 404" in server.log.read_text()


def test_a_switch_for_reasoning_beats_an_effort(server):
    for fields, thinks in [
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"reasoning_effort": "low", "enable_thinking": False}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"effort": "high"}}, True),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"think": "low"}, True),
    ]:
        assert server.prompt(messages=user(), **fields)["prompt"].endswith("<think>") == thinks, fields


def test_settings_and_earlier_reasoning_reach_the_template(serve, agent, tmp_path, sandbox):
    source = "{{ reasoning_effort | default('max') }} {{ clear_thinking }} {{ messages[-1].reasoning_content }}"
    (tmp_path / "t.jinja").write_text(source)
    sandbox.colibrid("add", agent, "--chat-template", tmp_path / "t.jinja")
    messages = [*user(), {"role": "assistant", "content": "", "reasoning": "kept"}]
    given = {"reasoning_effort": "high", "chat_template_kwargs": {"clear_thinking": False}}
    assert serve("agent").prompt(messages=messages, **given)["prompt"] == "high False kept"


def test_reasoning_ends_at_its_budget(server):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 3}}
    assert both_ways(server, f"abcdef{END}", extra_body=thinking)[:2] == ("abc", "ef")


def test_earlier_reasoning_is_cleared_as_asked(server):
    thought = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "x" * 10}, {"type": "text", "text": "."}],
    }

    def tokens(keep):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        body = {"messages": [*user(), thought, *user(), thought, *user()], "context_management": edits}
        return server.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    assert tokens("all") - tokens({"type": "thinking_turns", "value": 1}) == 12


def test_a_last_message_can_be_continued(server):
    messages = [*user("Count"), {"role": "assistant", "content": "1, 2,"}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert server.prompt(messages=messages, **continued)["prompt"].endswith("assistant<|text|>1, 2,")
    server.script(f" 3{END}")
    assert answer(server, CHAT, messages=messages, **continued) == " 3"


def test_what_is_not_text_in_a_tools_result_becomes_a_note(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    parts = [{"type": "text", "text": "Seen"}, image, {"type": "tool_reference", "tool_name": "now"}]
    rendered = server.prompt(messages=[*user(), {"role": "tool", "content": parts}])
    assert "Seen[An image was left out: this model reads only text.][The tool now is" in rendered["prompt"]
    messages = [*user(), {"role": "assistant", "content": []}, *user([{"type": "tool_result", "content": parts}])]
    counted = server.anthropic.messages.count_tokens(model="agent", messages=messages).input_tokens
    assert counted == len(rendered["token_ids"]) + len("assistant") + 3


def test_an_empty_text_block_that_comes_back_changes_no_prompt(server):
    def tokens(*texts):
        said = {"role": "assistant", "content": [{"type": "text", "text": text} for text in texts]}
        return server.anthropic.messages.count_tokens(model="agent", messages=[*user(), said, *user()]).input_tokens

    assert tokens("", "Hi") == tokens("Hi")


def test_a_deferred_tool_is_declared_once_a_search_has_named_it(server):
    def tokens(name, tools):
        found = user([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": name}]}])
        return server.anthropic.messages.count_tokens(model="agent", messages=found, tools=tools).input_tokens

    search, now = ({"name": name, "input_schema": {}} for name in ("search", "now"))
    deferred = [search, now | {"defer_loading": True}]
    assert (tokens("now", deferred), tokens("not", deferred)) == (tokens("now", [search, now]), tokens("not", [search]))
