"""The prompts of DeepSeek V4 and GLM-5.3: reasoning, efforts, results, and where the next prompt parts from one."""

import pytest

from colibri_client.chat.branches import likely_branches
from colibri_client.chat.messages import Call, Message
from colibri_client.chat.template import ChatTemplate
from colibri_client.chat.tokenizer import DSML, Tokenizer
from colibri_client.chat.tools.invoke import DsmlV4
from tests.client.test_prompts import documents, said, text_of, tokens_of
from tests.support.turns import FAMILIES, TOOLS, Turn, play

USER, ASSISTANT, STOP = (f"<\uff5c{each}\uff5c>" for each in ("User", "Assistant", "end\u2581of\u2581sentence"))
V4_TAGS = ["<think>", "</think>", DSML, USER, ASSISTANT, STOP]
V4 = documents(None, V4_TAGS, "deepseek_v4", eos_token=STOP)
GLM_STOPS = ["<|user|>", "<|observation|>", "<|endoftext|>"]
GLM = documents(
    "<|system|>Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
    "{% for m in messages %}<|{{ m.role | replace('tool', 'observation') }}|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{% endif %}",
    [*FAMILIES["glm-5"][1], *GLM_STOPS, "<|system|>", "<|assistant|>"],
)
CHAT = [Message("user", "A"), Message("assistant", "B", "old"), Message("user", "C")]


@pytest.mark.parametrize(
    ("rendering", "earlier", "end"),
    [
        ({}, "</think>", "</think>"),
        ({"think": True}, "</think>", "<think>"),
        ({"think": True, "tools": TOOLS}, "<think>old</think>", "<think>"),
        ({"think": True, "variables": {"drop_thinking": False}}, "<think>old</think>", "<think>"),
        ({"think": False, "tools": TOOLS}, "</think>", "</think>"),
    ],
)
def test_v4_drops_old_reasoning_unless_there_are_tools(rendering, earlier, end):
    assert text_of(V4, CHAT, **rendering).endswith(f"{USER}A{ASSISTANT}{earlier}B{STOP}{USER}C{ASSISTANT}{end}")


def test_v4_shows_results_in_the_order_of_their_calls_and_keeps_markers_as_text():
    calls = [Call("grep", {"pattern": DSML, "limit": 5}), Call("now", {})]
    messages = [Message("user", "A"), Message("assistant", "", "Hm.", calls)]
    messages += [*(Message("tool", call.name, call_id=call.id) for call in reversed(calls)), Message("user", STOP)]
    tokens, tokenizer = tokens_of(V4, messages, think=True), Tokenizer(V4)
    turn, _, after = tokenizer.decode(tokens).partition(STOP)
    results = "<tool_result>grep</tool_result>\n\n<tool_result>now</tool_result>"
    assert after == f"{USER}{results}\n\n{STOP}{ASSISTANT}<think>"
    assert [tokens.count(tokenizer.control_tokens[each]) for each in (DSML, STOP)] == [10, 1]
    assert tokenizer.control_tokens[STOP] in tokenizer.end_tokens
    assert isinstance(ChatTemplate(V4, tokenizer).syntax, DsmlV4)
    written = turn.partition("<think>")[2].replace(f">{DSML}<", ">a<")
    expected = Turn("", [("grep", {"pattern": "a", "limit": 5}), ("now", {})], "Hm.")
    for mode in ("auto", "strict", "required"):
        assert play("deepseek-4", written, mode=mode, prompt="<think>") == expected
    assert play("deepseek-4", written.replace("</think>", ""), prompt="<think>") == expected


@pytest.mark.parametrize(
    ("effort", "think", "start"),
    [("low", True, USER), ("max", False, USER), ("high", True, "High"), ("xhigh", True, "Max"), ("max", True, "Max")],
)
def test_v4_is_told_only_its_greater_efforts(effort, think, start):
    text = text_of(V4, said("uHi"), think=think, variables={"reasoning_effort": effort})
    assert text.removeprefix("Reasoning Effort: ").startswith(start)


def test_a_late_system_message_stays_in_place_though_the_template_would_move_it_to_the_top():
    source = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    )
    assert text_of(documents(source), said("sS", "uA", "aB", "sLate", "uC")) == "S[A][B][Late\n\nC]"


@pytest.mark.parametrize(
    ("effort", "think", "shown"),
    [
        (None, None, "max"),
        (None, False, "low"),
        ("none", False, "low"),
        ("high", False, "high"),
        ("minimal", True, "low"),
        ("medium", True, "high"),
        ("xhigh", True, "max"),
    ],
)
def test_glm_gets_the_nearest_effort_and_always_reasons(effort, think, shown):
    variables = {"reasoning_effort": effort} if effort else {}
    text = text_of(GLM, said("uHi"), think=think, variables=variables)
    assert text == f"<|system|>Effort: {shown}<|user|>Hi<|assistant|><think>"


def test_glm_stops_where_another_speaker_begins():
    assert set(Tokenizer(GLM).end_texts) == {*GLM_STOPS, "<|end|>"}


@pytest.mark.parametrize(("files", "user", "assistant"), [(V4, USER, ASSISTANT), (GLM, "<|user|>", "<|assistant|>")])
def test_state_is_kept_after_the_system_message_and_before_the_answer(files, user, assistant):
    tokenizer = Tokenizer(files)
    prompt = tokens_of(files, [Message("system", "S"), *CHAT], think=True)
    branches = likely_branches(prompt, ChatTemplate(files, tokenizer).turn_marks, near=32)
    first, last = (tokenizer.decode(prompt[position:]) for position in branches)
    assert (first.startswith(f"{user}A"), last) == (True, f"{assistant}<think>")
