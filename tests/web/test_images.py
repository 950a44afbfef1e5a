"""Pasting, dropping and choosing images."""

import base64
import json

from playwright.sync_api import expect

from tests.support import towers
from tests.web.page import DONE, ask, press

# Firefox leaves the data out of a made-up event, so it is put there afterwards.
GIVE = """([kind, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (x) => x.charCodeAt(0))], "a.png", { type: "image/png" }));
    const event = new Event(kind, { bubbles: true, cancelable: true });
    event.clipboardData = event.dataTransfer = transfer;
    document.getElementById("prompt").dispatchEvent(event);
}"""


def test_images_go_with_a_message_and_stay_with_it(visit, serve, tmp_path):
    server = serve(towers.write_model(tmp_path / "m"), "--max-tokens=9", "--temperature=0", "--no-think")
    page = visit(server, "chat")
    first, second, third = (towers.png(seed=seed) for seed in range(3))
    for kind, data in (("paste", first), ("drop", second)):
        page.evaluate(GIVE, [kind, base64.b64encode(data).decode()])
    expect(page.locator("#attachments img")).to_have_count(2)
    files = [{"name": "c.png", "mimeType": "image/png", "buffer": third}]
    page.locator("#picker").set_input_files([*files, {"name": "d.txt", "mimeType": "text/plain", "buffer": b"Hi"}])
    expect(page.get_by_role("alert")).to_contain_text("d.txt is not a PNG")
    press(page, "Remove image 2")
    ask(page, "What are these?")
    expect(page.locator("#attachments img")).to_have_count(0)
    expect(page.locator(".note .error")).to_have_count(0)
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)
    assert page.locator(".user img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 101
    press(page.locator(DONE), "Retry")
    page.wait_for_timeout(100)
    expect(page.locator("#send")).to_be_enabled()
    sent = json.loads(page.evaluate("JSON.stringify(requests.at(-1).messages[0].content)"))
    assert [part["image_url"]["url"] for part in sent[:2]] == [towers.data_url(first), towers.data_url(third)]


def test_a_model_that_reads_only_text_says_so(page):
    page.evaluate(GIVE, ["paste", base64.b64encode(towers.png()).decode()])
    expect(page.locator("#attachments img")).to_have_count(1)
    expect(ask(page, "")).to_contain_text("the model is text-only")
    expect(page.locator("#title")).to_have_value("An image")
