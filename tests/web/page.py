"""What the tests do to the page, and to the model behind it."""

from playwright.sync_api import expect

CONTEXT = 1500  # of the shared server. A token is a byte
LONG_NAME = "long-" * 19 + "name"
QUOTA_BYTES = 8 << 20
DONE = '.assistant[aria-busy="false"]'
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}
# Firefox doesn't tell Playwright a request's body.
RECORD_REQUESTS = """{
    const send = fetch;
    window.requests = [];
    window.fetch = (path, options) => (options.body && requests.push(JSON.parse(options.body)), send(path, options));
}"""


class Script:
    def __init__(self, server, sandbox):
        self._server = server
        self._pause = sandbox.home / "script.pause"

    def say(self, text, pause_after=None):
        """What the next answers will be."""
        self._server.script(f"{text}<|end|>")
        if pause_after is not None:
            self.pause_after(pause_after)

    def pause_after(self, tokens):
        self._pause.write_text(str(tokens))

    def resume(self):
        self._pause.unlink(missing_ok=True)


def send(page, text):
    page.locator("#prompt").fill(text)
    page.locator("#send").click()


def ask(page, text):
    """Returns the answer's node, once it has ended."""
    earlier = page.locator(".assistant").count()
    send(page, text)
    expect(page.locator(DONE)).to_have_count(earlier + 1)
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(DONE).last


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def last_sent(page):
    return [message["content"] for message in page.evaluate("requests.at(-1).messages")]


def expect_messages(page, *texts):
    expect(page.locator(".user .text, .answer")).to_have_text(list(texts))


def next_frames(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def picture(page, canvas):
    next_frames(page)
    return page.locator(canvas).evaluate("canvas => canvas.toDataURL()")


def settled(page, canvas):
    while (before := picture(page, canvas)) != (page.wait_for_timeout(600) or picture(page, canvas)):
        pass
    return before
