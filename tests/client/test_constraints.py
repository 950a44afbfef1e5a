"""A grammar allows what the model was trained to write around an answer, and its work is bounded."""

import threading
import time

import pytest

from colibri_client.chat.messages import Tool
from colibri_client.grammar import matcher
from colibri_client.grammar.gbnf import from_gbnf
from colibri_client.grammar.lark import from_schema
from colibri_client.grammar.matcher import GrammarError
from tests.client.test_grammars import TOKENIZER, allows
from tests.client.test_slips import ALL_BEGIN, ALL_END, BEGIN, END, HERMES_NOW, NOW, NOW_OBJECT, SEPARATOR
from tests.gguf_models.test_vocabulary import BYTES, tokenizer
from tests.support.turns import ForbiddenError, Turn, play, play_tokens

CODER_NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
FENCED = f"{BEGIN}function{SEPARATOR}now\n```json\n{{}}\n```{END}"
WITH_ID = NOW_OBJECT[:-1] + ', "id": "a1b2c3d4e"}'
OBJECT = from_schema({"type": "object"})


@pytest.mark.parametrize("mode", ["auto", "required", "strict"])
@pytest.mark.parametrize(
    ("family", "prompt", "text"),
    [
        ("glm-4.5", "", "\n<think>Hm.</think>\n<tool_call>now\n</tool_call>\n<tool_call>now\n</tool_call>"),
        ("glm-5", "<think>", "Hm.</think><tool_call>now</tool_call><tool_call>now</tool_call>"),
        ("qwen3", "", f"<think>\nHm.</think>\n\n{HERMES_NOW}\n{HERMES_NOW}"),
        ("coder", "<think>\n", f"Hm.</think>\n\n{CODER_NOW}{CODER_NOW}\n"),
        ("gemma", "", "<|channel>thought\nHm.<channel|>" + "<|tool_call>call:now{}<tool_call|>" * 2),
        ("deepseek-3", "<think>\n", f"Hm.</think>\n\n{ALL_BEGIN}{FENCED}\n{FENCED}{ALL_END}"),
        ("mixtral", "", f"[THINK]Hm.[/THINK][TOOL_CALLS] [{WITH_ID}, {WITH_ID}]"),
        ("mistral", "", "[THINK]Hm.[/THINK]" + "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}" * 2),
    ],
)
def test_a_turn_as_the_template_writes_it_is_allowed(family, prompt, text, mode):
    assert play(family, text, mode=mode, prompt=f"Hi{prompt}") == Turn("", [NOW, NOW], "Hm.")


def test_mistral_is_held_to_its_templates_own_form():
    with pytest.raises(ForbiddenError):
        play("mistral", f"[TOOL_CALLS][{NOW_OBJECT}]", mode="required")


def test_values_may_be_as_a_template_prints_them():
    properties = {"Flag": {"type": "boolean"}, "else": {"type": ["integer", "null"]}}
    tools, calls = [Tool("f", "", {"properties": properties})], [("f", {"Flag": False, "else": None})]
    coder = "<function=f>\n<parameter=Flag>\nFalse\n</parameter>\n<parameter=else>\nNone\n</parameter>\n</function>"
    assert play("coder", coder, tools, "strict") == Turn("", calls)
    gemma = "<|tool_call>call:f{else:None,Flag:false}<tool_call|>Wait."
    assert play("gemma", gemma, tools, "strict") == Turn("Wait.", calls)


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning"),
    [("", "\n<think>Hm.</think>\n{}", "Hm."), ("<think></think>", "\n{}", ""), ("", "\n\n{}", "")],
)
def test_line_breaks_before_an_answer_are_free_and_not_shown(prompt, text, reasoning):
    assert play("glm-4.5", text, tools=[], answer=OBJECT, prompt=f"Hi{prompt}") == Turn("{}", [], reasoning)


def test_line_breaks_are_few_and_a_grammars_own_are_shown():
    with pytest.raises(ForbiddenError):
        play("glm-4.5", "\n\n\n{}", tools=[], answer=OBJECT)
    assert play("glm-4.5", "\na", tools=[], answer=from_gbnf(r'root ::= "\n" "a"')) == Turn("\na")


def test_the_space_that_sentence_piece_drops_is_free():
    words = ["▁", "Y", "e", "s", "Ye", "Yes", "▁Yes", "{", "▁{"]
    pieces, names = tokenizer(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *words, *BYTES],
        scores=[0.0] * (259 + len(words)),
        token_type=[2, 3, 3] + [1] * len(words) + [6] * 256,
        eos_token_id=2,
    )

    def written(grammar, *tokens, raw=False):
        return play_tokens(pieces, [names.index(each) for each in tokens], answer=grammar, raw=raw).text

    yes_or_no, spaced = from_gbnf('root ::= "Yes" | "No"'), from_gbnf('root ::= " Yes" | "No"')
    assert written(yes_or_no, "▁Yes") == written(yes_or_no, "Yes") == "Yes"
    assert written(OBJECT, "▁{", "<0x7D>") == "{}"
    assert written(spaced, "▁", "▁Yes") == written(spaced, "▁Yes", raw=True) == " Yes"
    for grammar, raw in ((spaced, False), (yes_or_no, True)):  # the text would not be the grammar's
        with pytest.raises(ForbiddenError):
            written(grammar, "▁Yes", raw=raw)


@pytest.mark.slow
def test_an_ambiguous_grammar_ends_its_own_answer():
    with pytest.raises(GrammarError, match=r"can't go on.*ambiguous"):
        allows(from_gbnf("root ::= x\nx ::= x x x | x x | ."), b"a" * 5000)


def test_recursion_at_a_rules_end_becomes_a_repeat():
    grammar = from_gbnf('root ::= [a-z] root | "," root | "."')
    assert "start" not in grammar.removeprefix("start")
    assert [allows(grammar, each) for each in (b"ab,ab.", b".", b"ab")] == [True, True, False]


def test_work_is_given_up_at_its_limit_and_waiting_is_no_work():
    is_over = threading.Event()

    def spin():
        while not is_over.is_set():
            pass

    try:
        with pytest.raises(TimeoutError):
            matcher._run_within(0.01, spin)
    finally:
        is_over.set()
    assert matcher._run_within(0.05, lambda: time.sleep(0.2) or TOKENIZER)[0] is TOKENIZER
