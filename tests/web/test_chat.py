"""Asking, and reading an answer as it comes."""

import pytest
from playwright.sync_api import expect

from tests.web.page import CONTEXT, DONE, LONG_NAME, ask, expect_messages, last_sent, next_frames, press, send

CODE = "class A:\n  def __init__(self):\n    self._a_ = 2*3*4\n\n```py\nif a:\n\tb\n```"
FROM_END = "messages.scrollHeight - messages.scrollTop - messages.clientHeight"


def pasted(page):
    page.locator("#prompt").fill("")
    page.keyboard.press("Control+v")
    return page.locator("#prompt")


def test_reasoning_is_folded_and_stays_as_the_reader_left_it(page, script):
    script.say("<think>Let me see.</think>Some **bold** text", pause_after=7)
    send(page, "Hello")
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.get_by_text("Let me")).to_be_hidden()
    page.locator("summary").click()
    script.resume()
    expect(page.locator(f"{DONE} strong")).to_have_text("bold")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    ask(page, "More")
    expect(page.get_by_text("Let me see.").last).to_be_hidden()
    assert last_sent(page) == ["Hello", "Some **bold** text", "More"]


@pytest.mark.parametrize("text", ["1945.", "1945. It ended.\n1939. It began."])
def test_a_year_that_looks_like_a_list_is_shown_whole(page, script, text):
    script.say(text)
    answer = ask(page, "When?").locator(".answer")
    assert answer.inner_text().split() == text.split()
    assert answer.locator(".number").first.bounding_box()["x"] >= answer.bounding_box()["x"] - 1


@pytest.mark.parametrize("before", ["", "delete Navigator.prototype.clipboard"], ids=["localhost", "plain HTTP"])
def test_an_answer_can_be_copied_and_shown_raw(visit, server, script, before):
    page = visit(server, "chat", before=before)
    script.say(CODE)
    answer = ask(page, "Code?")
    assert answer.locator("p").inner_text() == CODE.partition("\n\n")[0]
    for name, copied in (("Copy", CODE), ("Copy the code", "if a:\n\tb")):
        press(answer, name)
        expect(page.locator(".copied").last).to_have_text("Copied")
        expect(pasted(page)).to_have_value(copied)
    press(answer, "Raw")
    assert answer.locator(".answer").inner_text() == CODE
    press(answer, "Raw")
    expect(answer.locator(".code")).to_be_visible()


def test_a_double_click_sends_one_message(page, script):
    script.say("Whole.", pause_after=2)
    page.locator("#prompt").fill("Hi")
    page.locator("#send").dblclick(delay=80)
    expect_messages(page, "Hi", "Wh")
    script.resume()
    expect(page.locator(f"{DONE} .answer")).to_have_text("Whole.")
    page.get_by_role("button", name="Edit").dblclick(delay=80)
    assert page.evaluate("requests.length") == 1


def test_a_selection_holds_while_its_paragraph_grows(page, script):
    script.say("First words and **bold** ones.\n\n- a\n- b", pause_after=19)
    send(page, "Go")
    expect(page.locator(".answer")).to_have_text("First words and **b")
    paragraph = page.locator(".answer p")
    paragraph.drag_to(paragraph, source_position={"x": 1, "y": 10}, target_position={"x": 70, "y": 10})
    selected = page.evaluate("getSelection().toString()")
    assert selected.startswith("First")
    script.resume()
    expect(page.locator(f"{DONE} li")).to_have_count(2)
    assert page.evaluate("getSelection().toString()") == selected


def test_it_follows_the_answer_through_a_resize_until_the_reader_scrolls_back(page, script):
    def stream_to(lines):
        script.pause_after(len(line) * lines)
        expect(page.locator(".answer")).to_have_text("one two " * lines)
        next_frames(page)

    line = "one two\n"
    script.say(line * 150, pause_after=1)
    send(page, "Go")
    for lines, (width, height) in enumerate([(1280, 720), (400, 380), (1100, 800), (900, 300)], 2):
        page.set_viewport_size({"width": width, "height": height})
        stream_to(20 * lines)
        assert page.evaluate(FROM_END) < 2
    page.locator("#messages").evaluate("log => log.scrollBy(0, -200)")
    expect(page.locator("#to-end")).to_be_visible()
    top = page.evaluate("messages.scrollTop")
    stream_to(120)
    assert page.evaluate("messages.scrollTop") == top
    press(page, "Go to the end")
    stream_to(140)
    assert page.evaluate(FROM_END) < 2


def test_retry_and_edit_keep_the_earlier_versions(page, script):
    ask(page, "One")
    script.say("Again.")
    press(page, "Retry")
    expect(page.locator(f"{DONE} .answer")).to_have_text("Again.")
    assert last_sent(page) == ["One"]
    script.say("Next.")
    ask(page, "Two")

    first = page.locator(".user").first
    press(first, "Edit")
    page.keyboard.type(" more")
    page.keyboard.press("Escape")
    expect(first.get_by_role("button", name="Edit")).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.type(", edited")
    page.keyboard.press("Enter")
    expect(page.locator(DONE)).to_have_count(1)
    expect_messages(page, "One, edited", "Next.")
    assert last_sent(page) == ["One, edited"]

    page.reload()
    press(first, "Previous version")
    expect_messages(page, "One", "Again.", "Two", "Next.")
    press(page.locator(".assistant").first, "Previous version")
    expect_messages(page, "One", "Fine.")
    ask(page, "Three")
    assert last_sent(page) == ["One", "Fine.", "Three"]


def test_the_picker_chooses_who_answers_and_a_conversation_remembers_it(page):
    assert sorted(page.locator("#model option").all_inner_texts()) == ["agent", "dense", LONG_NAME]  # and no encoder
    ask(page, "First")
    press(page, "New chat")
    page.locator("#model").select_option("dense")
    expect(ask(page, "Second").locator(".model")).to_have_text("dense")
    assert page.evaluate("requests.at(-1).model") == "dense"
    press(page, "First")
    expect(page.locator("#model")).to_have_value("agent")


def test_a_message_that_does_not_fit_goes_on_in_a_new_conversation(page):
    for letter in "abcd":
        ask(page, letter * 300)
    refused = ask(page, "e" * 300)
    expect(refused).to_contain_text(f"the context holds {CONTEXT}")
    press(refused, "Go on in a new conversation")
    expect_messages(page, "d" * 300, "Fine.", "e" * 300, "Fine.")
    expect(page.locator(".conversation")).to_have_count(2)

    press(page, "New chat")
    expect(ask(page, "f" * CONTEXT)).not_to_contain_text("Go on")  # it would fit no better there


def test_an_answer_that_fills_the_context_ends_with_the_same_offer(page, script):
    script.say("word " * 100)
    answer = ask(page, "a" * (CONTEXT - 100))
    expect(answer).to_contain_text("The context is full.")
    press(answer, "Go on in a new conversation")
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#prompt")).to_be_focused()
