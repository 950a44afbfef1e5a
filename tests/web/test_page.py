"""The dashboard in a real browser, on a real server and daemon."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.api import write_agent
from tests.support.sandbox import wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
DONE = '.assistant[aria-busy="false"]'


def send(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


def picture(page, canvas):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(canvas).evaluate("canvas => canvas.toDataURL()")


def settled(page, canvas):
    while (before := picture(page, canvas)) != (page.wait_for_timeout(600) or picture(page, canvas)):
        pass
    return before


def test_an_answer_streams_in_with_its_reasoning_folded_and_its_figures(sandbox, serve, agent, visit):
    server = serve(agent, "--think", is_scripted=True)
    server.script("Let me see.</think># Title\n\nSome **bold** text<|end|>")
    page = visit(server)
    expect(page.locator("#model")).to_have_value("agent")
    send(page, "Hello")
    expect(page.locator(f"{DONE} .answer strong")).to_have_text("bold")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()

    [answer] = server.http.get("/dashboard/state").json()["answers"]
    expect(page.locator("#prefill")).to_have_text(f"{answer['prompt_tokens']}of {answer['prompt_tokens']}")
    expect(page.locator("#speed-note")).to_have_text(f"{answer['sampled_tokens']} tokens")
    expect(page.locator("#first-token")).to_have_text(f"{answer['first_token_seconds']:.2f}s")
    assert all(answer["split"].values())
    expect(page.locator("#answers .bar i")).to_have_count(4)
    expect(page.locator("#tiers-legend")).to_contain_text(f"RAM {sandbox.model_status('agent')['experts']['ram']}")
    expect(page.locator("#clients")).to_contain_text(f"pid {server.process.pid}")
    expect(page.locator("#drives")).to_contain_text(str(agent))

    with page.expect_request("**/v1/chat/completions") as second:
        send(page, "More")
    assert [each["content"] for each in second.value.post_data_json["messages"]] == [
        *("Hello", "# Title\n\nSome **bold** text", "More")
    ]


def test_a_slow_answer_shows_as_it_comes_and_can_be_stopped(sandbox, serve, tmp_path, visit):
    folder = write_agent(tmp_path / "slow", **tiny.WIDE)
    sandbox.serve_faulty("8M", {folder: {"rate": 40e6}})
    server = serve(folder, is_scripted=True)
    server.script("word " * 300)
    page = visit(server)
    for stop in (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")):
        send(page, "Go")
        expect(page.locator('.assistant[aria-busy="true"]')).to_contain_text("word word")
        expect(page.locator("#speed-note")).to_contain_text("so far")
        expect(page.locator("#drives .fact")).to_contain_text("MiB/s")
        stop()
        expect(page.locator(".assistant").last).to_contain_text("Stopped.")
        server.wait_for(active=0)
        assert 2 <= page.locator(".answer").last.inner_text().count("word") < 300


def test_a_prompt_that_is_stopped_stays_unfinished_and_is_offered_again(sandbox, serve, tmp_path, visit):
    folder = write_agent(tmp_path / "slow", **tiny.WIDE, num_hidden_layers=3)  # The last reads nothing for a prompt.
    sandbox.serve_faulty("16M", {folder: {"rate": 20e6}})
    server = serve(folder, "--prefill-chunk=32")
    page = visit(server)
    send(page, text := "A line.\n" * 120)
    expect(page.locator("#prefill")).to_contain_text(re.compile(r"^[1-9]"))
    page.get_by_role("tab", name="Brain").click()
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped.")).to_be_in_viewport()
    expect(page.locator("#prompt")).to_have_value(text)
    server.wait_for(active=0)
    [answer] = server.http.get("/dashboard/state").json()["answers"]
    assert (answer["prompt_done"] < answer["prompt_tokens"], answer["sampled_tokens"]) == (True, 0)
    assert all(answer["split"].values())


def test_the_brain_lights_up_for_any_client_and_tells_of_each_cell(sandbox, serve, agent, visit):
    page = visit(serve(agent), "brain")
    expect(page.locator("#brain-title")).to_have_text("16 experts: 2 layers of 8")
    cold = settled(page, "#cells")
    # The sparks' colour is in no cell. They are looked for in every frame, since they fade.
    page.locator("#cells").evaluate(
        """canvas => setInterval(() => {
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            if (new Uint32Array(data.buffer).includes(0xffc8f4ff)) canvas.dataset.hasFlashed = "yes";
        }, 30)"""
    )
    answer = sandbox.answer("agent", "Hello", "--max-tokens=30", "--ignore-eos", "--draft=0")
    expect(page.locator("#cells")).to_have_attribute("data-has-flashed", "yes")
    assert settled(page, "#cells") != cold

    box, card, chosen = page.locator("#cells").bounding_box(), page.locator("#expert"), 0
    page.mouse.move(box["x"] + box["width"] - 5, box["y"] + box["height"] - 5)
    expect(card).to_contain_text("Layer 1, expert 7")
    expect(card).to_contain_text("not measured yet")
    page.locator("#cells").focus()
    for expert in reversed(range(8)):
        expect(card).to_contain_text(f"Layer 1, expert {expert}")
        chosen += int(re.search(r"(\d+) times", card.inner_text())[1])
        page.keyboard.press("ArrowLeft")
    assert chosen == 2 * (answer["prompt_tokens"] + 29)


def test_the_atlas_says_how_to_measure_it_and_then_turns_and_zooms(sandbox, serve, agent, tmp_path, visit):
    page = visit(serve(agent), "atlas")
    expect(page.locator("#atlas-command")).to_have_text("colibri-client atlas agent")
    (own := tmp_path / "<img src=x>.txt").write_text("zzz " * 40)
    sandbox.client("atlas", "agent", own, "--tokens=100")
    expect(page.locator("#topics button")).to_have_count(13)
    expect(page.locator("#topics button").last).to_have_text("<img src=x>")
    expect(page.locator("#unmeasured")).to_be_hidden()

    def drag():
        page.locator("#galaxy").drag_to(page.locator("#galaxy"), target_position={"x": 30, "y": 30})

    pictures = [settled(page, "#galaxy")]
    keys = [lambda key=key: page.locator("#galaxy").press(key) for key in ("ArrowUp", "+")]
    for action in (drag, lambda: page.mouse.wheel(0, -200), *keys, page.get_by_role("button", name="law").click):
        action()
        wait_until(lambda: picture(page, "#galaxy") not in pictures)
        pictures.append(picture(page, "#galaxy"))
    page.get_by_role("button", name="law").click()
    page.locator("#galaxy").press("n")
    expect(page.locator("#expert .bar")).to_have_count(3)


def test_the_page_says_when_the_daemon_or_the_server_is_away_and_carries_on(sandbox, serve, agent, visit):
    server = serve(agent, "--max-tokens=4")
    page = visit(server, "brain")
    expect(page.locator("#brain-title")).to_contain_text("16 experts")
    os.kill(pid := sandbox.status()["pid"], signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("The daemon is away: it has not answered")
    finally:
        os.kill(pid, signal.SIGCONT)
    sandbox.colibrid("stop")
    expect(page.get_by_role("alert")).to_contain_text("The daemon is away: no daemon is running")
    page.wait_for_timeout(1500)
    sandbox.colibrid("status", code=1)  # looking starts none
    sandbox.serve()
    expect(page.get_by_role("alert")).to_be_hidden()
    send(page, "Back?")
    expect(page.locator(DONE)).to_contain_text("It reached the limit of tokens.")

    server.process.send_signal(signal.SIGTERM)
    expect(page.get_by_role("alert")).to_contain_text("The server is not answering")
    send(page, "Still there?")
    expect(page.locator(DONE).last).to_contain_text("Failed: the server is not answering")
    expect(page.locator("#prompt")).to_have_value("Still there?")


def test_markup_stays_text(sandbox, serve, tmp_path, visit):
    folder = write_agent(tmp_path / MARKUP.replace("/", ""))
    server = serve(folder, "--think", is_scripted=True)
    server.script(f"{MARKUP}</think>{MARKUP} [a](javascript:alert(1)) ![b](http://localhost:9/b.png)<|end|>")
    page = visit(server)
    # No name that the daemon accepts has markup, so one is slipped into what the page is told.
    page.route(
        "**/dashboard/state*",
        lambda route: route.fulfill(body=re.sub(r'"(name|model)":"[^"]+"', rf'"\1":"{MARKUP}"', route.fetch().text())),
    )
    expect(page.locator("#model option")).to_have_text(MARKUP)
    expect(page.locator("#clients")).to_contain_text(MARKUP)
    expect(page.locator("#drives")).to_contain_text(folder.name)
    send(page, "Hi")
    expect(page.locator(".error")).to_contain_text(f"no model is named '{MARKUP}'")
    assert page.locator("body img, body b").count() == 1  # the logo
    page.unroute_all(behavior="wait")
    expect(page.locator("#model option")).not_to_have_text(MARKUP)
    send(page, MARKUP)
    expect(page.locator(f"{DONE} .answer").last).to_have_text(f"{MARKUP} [a](javascript:alert(1)) b")
    expect(page.locator(".user").last).to_have_text(MARKUP)
    expect(page.locator("details div").last).to_have_text(MARKUP)
    assert page.locator("body img, body b").count() == 1


def test_with_a_key_the_page_asks_for_it_once(sandbox, serve, agent, visit):
    server = serve(agent, "--max-tokens=4", key="s3crèt")
    for path in ("state", "atlas", "files/../state"):
        assert server.http.get(f"/dashboard/{path}").status_code == 401
    page = visit(server)
    for key, note in (("wrong", "It is kept until"), ("s3crèt", "That key is wrong")):
        expect(page.get_by_role("dialog")).to_contain_text(note)
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_value("agent")
    page.reload()
    send(page, "Hi")
    expect(page.locator(DONE)).to_contain_text("limit of tokens")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_narrow_window_holds_every_view_and_the_keyboard_reaches_them(sandbox, serve, agent, small, visit, scheme):
    sandbox.colibrid("add", small, f"--name={'long-' * 19}name")
    page = visit(serve(agent), viewport={"width": 340, "height": 700}, color_scheme=scheme)
    expect(page.locator("#model")).to_have_value("agent")
    page.keyboard.press("Tab")
    for view in ("brain", "atlas", "dashboard"):
        page.keyboard.press("ArrowRight")
        expect(page.locator(f"#{view}")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#tiers-legend")).to_contain_text("Disk only 16")
    background = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    assert (int(background[4:].split(",")[0]) > 128) == (scheme == "light")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("body")).not_to_have_css("background-color", background)
