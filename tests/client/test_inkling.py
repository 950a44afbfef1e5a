"""Inkling's turns: slips, cuts, and what each choice of tools lets the model write."""

import pytest

from colibri_client.chat.inkling import CALL, END, START, TEXT, THINKING
from colibri_client.chat.messages import Call, Message
from colibri_client.grammar.lark import from_choices, from_regex, from_schema
from tests.client.test_prompts import documents, text_of
from tests.support.inkling_chat import TAGS, TEMPLATE, called, said, thought
from tests.support.turns import ForbiddenError, Turn, play, tokenizer_of

NOW, GREP = ("now", {}), ("grep", {"limit": 5, "pattern": "a"})
GREP_CALL = called("grep", '{"limit":5,"pattern":"a"}')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (thought("A") + thought("B") + said("C") + said("D"), Turn("C\n\nD", [], "A\n\nB")),
        (f"{START}{THINKING}Hm.{TEXT}So.", Turn("So.", [], "Hm.")),
        (f"{START}{TEXT}Wait.{called('now')}", Turn("Wait.", [NOW])),
        (f"{START}Ann{TEXT}Hello{END}", Turn("Hello")),
        (f"{START}Hello there{END}", Turn("Hello there")),
        (GREP_CALL.replace("grep", "", 1), Turn("", [GREP])),
        (GREP_CALL.replace("grep", "g\nr", 1), Turn("", [GREP])),
        (GREP_CALL.replace('"name":"grep",', ""), Turn("", [GREP])),
        (f'{START}grep{CALL}{{"limit": "5", "pattern": "a"}}{END}', Turn("", [GREP])),
        (GREP_CALL.replace("}}", "}"), Turn("", [GREP])),
        (GREP_CALL.removesuffix(END), Turn("", [GREP])),
        (f"{START}now{CALL}soon{END}{called('now')}", Turn("soon", [NOW])),
        (f"{START}{CALL}{{}}{END}", Turn("{}")),
    ],
)
def test_a_slip_with_one_reading_gets_it(text, expected):
    assert play("inkling", text) == expected


def test_a_cut_shows_no_part_of_a_header_or_a_call():
    tokenizer = tokenizer_of("inkling")
    tokens = tokenizer.encode_raw(GREP_CALL)
    for cut in range(1, len(tokens)):
        assert play("inkling", said("Wait.") + tokenizer.decode(tokens[:cut]), is_cut=True) == Turn("Wait.")


def allowed(text, **options):
    try:
        play("inkling", text, **options)
    except ForbiddenError:
        return False
    return True


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "required"}, [False, False, True, False]),
        ({"mode": "none"}, [True, True, False, False]),
        ({"mode": "strict"}, [True, True, True, True]),
        ({"answer": from_choices(["Yes"])}, [True, False, True, False]),
    ],
)
@pytest.mark.parametrize("reasoning", ["", thought("Hm.")])
def test_the_grammar_follows_the_choice(options, expected, reasoning):
    turns = [said("Yes"), said("No"), GREP_CALL + called("now"), said("No") + GREP_CALL]
    outcomes = [allowed(reasoning + each, **options) for each in turns]
    if options.get("mode") == "none":  # the turn is over after its text
        outcomes[-1] = bool(play("inkling", turns[-1], **options).calls)
    assert outcomes == expected


@pytest.mark.parametrize("grammar", [from_schema({"type": "integer"}), from_regex("[0-9]+")])
def test_an_answer_that_could_go_on_ends_with_its_message(grammar):
    assert play("inkling", said("12"), answer=grammar) == Turn("12")
    assert not allowed(said(""), answer=grammar)


def test_a_forced_call_fits_its_schema_and_is_spelled_as_the_template_would():
    assert play("inkling", GREP_CALL.replace("grep", "", 1), mode="required").calls == [GREP]
    wrong = ['{"limit":"5"}', '{"other":1}', '{"pattern":"a","limit":5}', '{"limit": 5}']
    assert not any(allowed(called("grep", each), mode="required") for each in wrong)
    assert not allowed(called("never"), mode="required")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_turn_ends_with_its_first_call_unless_they_may_be_parallel(mode):
    assert play("inkling", GREP_CALL + called("now"), mode=mode, is_parallel=False).calls == [GREP]


def test_the_model_opens_its_turn_whatever_the_template_would_do():
    files = documents(TEMPLATE + "{{ '<|message_model|>' if add_generation_prompt }}", TAGS)
    assert text_of(files, [Message("user", "Hi")]).endswith(f"Hi{END}")


def test_a_speakers_name_is_left_out_beside_calls():
    message = Message("assistant", "Wait.", calls=[Call("now", {})], name="Ann")
    assert said("Wait.") + called("now") in text_of(documents(TEMPLATE, TAGS), [message])
