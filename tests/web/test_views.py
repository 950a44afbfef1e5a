"""Pointing at experts in the Brain and the Atlas, with a keyboard and with fingers."""

import pytest
from playwright.sync_api import expect

from tests.support.sandbox import wait_until
from tests.web.page import PHONE, next_frames, picture, press

CANVASES = {"brain": "#cells", "atlas": "#galaxy"}
POINTER_EVENTS = """(canvas, [type, spots]) => spots.forEach(({ id, x, y }) => canvas.dispatchEvent(
    new PointerEvent(type, { pointerId: id, pointerType: "touch", clientX: x, clientY: y, bubbles: true })
))"""


def touch(page, target, *steps):
    """Each step has a spot for each finger, from the target's middle."""
    box = page.locator(target).bounding_box()
    left, top = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    steps = [[{"id": finger, "x": left + x, "y": top + y} for finger, (x, y) in enumerate(step)] for step in steps]
    if page.context.browser.browser_type.name == "chromium":
        session = page.context.new_cdp_session(page)
        for kind, spots in [("touchStart", steps[0]), *(("touchMove", step) for step in steps[1:]), ("touchEnd", [])]:
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": spots})
    else:  # Playwright has no touch in Firefox, so the events are made in the page
        moves = [("pointermove", step) for step in steps[1:]]
        for event in [("pointerdown", steps[0]), *moves, ("pointerup", steps[-1]), ("click", steps[0])]:
            page.locator(target).evaluate(POINTER_EVENTS, event)
    next_frames(page)


def visit_on_phone(visit, server, view):
    page = visit(server, view, **PHONE)
    expect(page.locator(f"#{view}-title")).to_contain_text("experts")
    next_frames(page)
    return page


def test_n_steps_through_a_topic_right_after_its_button(visit, server):
    page = visit(server, "atlas")
    press(page, "law")
    card = page.locator("#expert")
    page.keyboard.press("n")
    expect(card).to_be_visible()
    expect(card.locator(".bar")).to_have_count(3)
    page.keyboard.press("Escape")
    expect(card).to_be_hidden()


def test_a_tapped_card_closes_with_a_tap_on_its_cell_on_itself_or_elsewhere(visit, server):
    page = visit_on_phone(visit, server, "brain")
    card = page.locator("#expert")
    for target, spot in (("#cells", (30, -40)), ("#expert", (0, 0)), ("#brain-title", (0, 0))):
        touch(page, "#cells", [(30, -40)])
        expect(card).to_contain_text("Layer 0, expert 4")
        expect(card).to_be_visible()
        touch(page, target, [spot])
        expect(card).to_be_hidden()
    with page.expect_response("**/dashboard/state*"):
        pass
    next_frames(page)
    expect(card).to_be_hidden()


@pytest.mark.parametrize("view", CANVASES)
def test_two_fingers_pinch_and_pan(visit, server, view):
    page, canvas = visit_on_phone(visit, server, view), CANVASES[view]
    if view == "brain":  # its 16 cells are as large as cells get, so it is given less room
        page.locator(canvas).evaluate("canvas => canvas.style.height = '60px'")
    pictures = [picture(page, canvas)]
    pinch = [[(-x, 0), (x, 0)] for x in range(20, 70, 10)]
    pan = [[(x - 30, 0), (x + 30, 0)] for x in range(0, 50, 10)]
    for steps in (pinch, pan):
        touch(page, canvas, *steps)
        wait_until(lambda: picture(page, canvas) not in pictures)
        pictures.append(picture(page, canvas))
    assert page.evaluate("visualViewport.scale") == 1
    expect(page.locator("#expert")).to_be_hidden()
    if view == "atlas":
        press(page, "Reset the view")
        wait_until(lambda: picture(page, canvas) == pictures[0])


def test_the_brain_can_be_left_with_a_card_open_and_entered_before_the_server_answers(visit, server):
    page = visit_on_phone(visit, server, "brain")
    touch(page, "#cells", [(0, 0)])
    expect(page.locator("#expert")).to_be_visible()
    page.evaluate("() => { window.fetch = () => new Promise(() => {}); }")
    for view in ("dashboard", "brain"):
        page.evaluate("view => location.hash = `#/${view}`", view)
        expect(page.locator(f"#{view}")).to_be_visible()
        next_frames(page)
    expect(page.locator("#expert")).to_be_hidden()
    touch(page, "#cells", [(30, 40)])
    expect(page.locator("#expert")).to_contain_text("Layer 1, expert 4")


def test_each_view_says_that_a_dense_model_has_no_experts(visit, server):
    page = visit(server)
    page.locator("#model").select_option("dense")
    expect(page.locator("#hit-rate-note")).to_have_text("no experts")
    for view in ("brain", "atlas"):
        page.locator(f"#{view}-tab").click()
        expect(page.locator(f"#{view}-title")).to_have_text("This model has no experts")
