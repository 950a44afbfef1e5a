"""The dashboard in a real browser, on a real server and daemon."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.api import write_agent
from tests.support.sandbox import wait_until
from tests.web.page import DONE, LONG_NAME, ask, last_sent, picture, send, settled

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
HIDE = """isHidden => {
    Object.defineProperty(document, "hidden", { value: isHidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_the_figures_are_those_of_the_answer_even_for_a_tab_that_was_hidden(sandbox, serve, agent, visit):
    server = serve(agent, "--max-tokens=30", "--temperature=0")
    page = visit(server)
    expect(page.locator("#chart-legend")).to_contain_text("up to 0.00 tokens/s")
    page.evaluate(HIDE, True)
    ask(page, "Hello")
    page.wait_for_timeout(2500)  # longer than the page remembers a counter
    expect(page.locator("#speed-note")).to_have_text("no answer yet")
    page.evaluate(HIDE, False)
    expect(page.locator("#chart-legend")).to_contain_text(re.compile(r"up to [1-9][\d.]* tokens/s"))

    [answer] = server.http.get("/dashboard/state").json()["answers"]
    expect(page.locator("#prefill")).to_have_text(f"{answer['prompt_tokens']}of {answer['prompt_tokens']}")
    expect(page.locator("#speed-note")).to_have_text(f"{answer['sampled_tokens']} tokens")
    expect(page.locator("#first-token")).to_have_text(f"{answer['first_token_seconds']:.2f}s")
    assert all(answer["split"].values())
    expect(page.locator("#answers .bar i")).to_have_count(4)
    expect(page.locator("#tiers-legend")).to_contain_text(f"RAM {sandbox.model_status('agent')['experts']['ram']}")
    expect(page.locator("#clients")).to_contain_text(f"pid {server.process.pid}")
    expect(page.locator("#drives")).to_contain_text(str(agent))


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


def test_the_first_pass_shows_its_progress_and_can_be_stopped(sandbox, serve, tmp_path, visit):
    folder = write_agent(tmp_path / "slow", **tiny.WIDE, num_hidden_layers=4)  # The last reads nothing for a prompt.
    sandbox.serve_faulty("16M", {})
    server = serve(folder, "--max-tokens=2", "--temperature=0")
    page = visit(server, "brain")
    sandbox.set_rules({folder: {"rate": 1e6}})
    send(page, "A line.\n" * 20)
    for node in ("#brain-progress", ".note"):
        expect(page.locator(node)).to_contain_text(re.compile(r"Reading the prompt: [1-9]\d?% of 1\d\d tokens"))
    expect(page.locator("#prefill")).to_contain_text(re.compile(r"^[1-9]\d?%"))
    expect(page.locator("#hit-rate-note")).to_have_text("in its first pass")
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped.")).to_be_in_viewport()
    sandbox.set_rules({})
    server.wait_for(active=0)
    expect(page.locator("#brain-progress")).to_be_hidden()
    ask(page, "Instead")
    assert last_sent(page) == ["Instead"]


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


def test_the_page_says_when_the_daemon_or_the_server_is_away_and_carries_on(sandbox, serve, agent, visit):
    server = serve(agent, "--max-tokens=4", "--temperature=0")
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
    expect(page.get_by_role("button", name="Retry").last).to_be_enabled()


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
    expect(page.locator(".user .text").last).to_have_text(MARKUP)
    expect(page.locator("details div").last).to_have_text(MARKUP)
    assert page.locator("body img, body b").count() == 1


def test_with_a_key_the_page_asks_for_it_once(sandbox, serve, agent, visit):
    server = serve(agent, "--max-tokens=4", "--temperature=0", key="s3crèt")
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


def test_a_narrow_window_holds_every_view_and_the_keyboard_reaches_them(visit, server):
    page = visit(server, viewport={"width": 340, "height": 700})
    expect(page.locator("#model")).to_have_value("agent")
    page.keyboard.press("Tab")
    for view in ("brain", "atlas", "chat", "dashboard"):
        page.keyboard.press("ArrowRight")
        expect(page.locator(f"#{view}")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_be_focused()
    page.locator("#model").select_option(LONG_NAME)
    expect(page.locator("#tiers-legend")).to_contain_text("Disk only 16")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_is_the_systems_until_it_is_switched(visit, server, scheme):
    page = visit(server, color_scheme=scheme)
    background = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    is_dark = page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")  # Firefox can't be told which it is
    assert (int(background[4:].split(",")[0]) < 128) == is_dark
    page.locator("#theme").press("Enter")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", background)
