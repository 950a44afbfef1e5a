"""Conversations are kept in the browser: through reloads, by two tabs, and when its storage fails."""

import pytest
from playwright.sync_api import expect

from tests.web.page import DONE, PHONE, QUOTA_BYTES, ask, expect_messages, last_sent, press, send

BLOCK_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""
# With random bytes, which can't be compressed, and in ever smaller pieces.
FILL_STORAGE = """async most => {
    const opening = indexedDB.open("filler");
    opening.onupgradeneeded = () => opening.result.createObjectStore("bytes", { autoIncrement: true });
    await new Promise(done => opening.onsuccess = done);
    const add = bytes => new Promise(done => {
        const transaction = opening.result.transaction("bytes", "readwrite");
        transaction.objectStore("bytes").add(Uint8Array.from({ length: bytes }, () => 256 * Math.random()));
        transaction.oncomplete = transaction.onabort = event => done(event.type === "complete");
    });
    for (const bytes of [1 << 20, 1 << 16]) {
        while (await add(bytes)) if ((most -= bytes) < 0) throw "there is no quota";
        opening.result.transaction("bytes", "readwrite"); // in Firefox, the first after a refusal can only delete
    }
    opening.result.close();
}"""
WOULD_ASK_TO_STAY = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def titles(page):
    return page.locator(".conversation .open:enabled span")


def test_a_reload_and_a_new_chat_keep_the_conversation_and_its_draft(page):
    ask(page, "First")
    page.locator("#prompt").fill("half a thought")
    page.reload()
    expect_messages(page, "First", "Fine.")
    expect(page.locator("#prompt")).to_have_value("half a thought")
    press(page, "New chat")
    expect(page.locator("#prompt")).to_have_value("")
    ask(page, "Second")
    assert last_sent(page) == ["Second"]
    expect(titles(page)).to_have_text(["Second", "First"])
    press(page, "First")
    expect(page.locator("#prompt")).to_have_value("half a thought")
    ask(page, "More")
    assert last_sent(page) == ["First", "Fine.", "More"]
    expect(titles(page)).to_have_text(["First", "Second"])


def test_an_answer_goes_on_behind_a_new_chat_and_a_reload_keeps_what_has_come(page, script, visit, server):
    script.say("Half and half", pause_after=4)
    send(page, "First")
    expect_messages(page, "First", "Half")
    press(page, "New chat")
    expect(page.locator(".conversation")).to_contain_text("answering")
    script.pause_after(8)
    other = visit(server, "chat", beside=page)
    press(other, "First")
    expect_messages(other, "First", "Half and")
    page.bring_to_front()
    page.reload()
    press(page, "First")
    expect_messages(page, "First", "Half and")
    expect(page.locator(DONE)).to_contain_text("Unfinished.")


def test_they_can_be_renamed_found_deleted_and_brought_back(page):
    for text in ("About cats", "About dogs"):
        press(page, "New chat")
        ask(page, text)
    page.locator("#title").fill("<b>Pets</b>")
    page.keyboard.press("Enter")
    page.locator("#search").fill("DOGS")
    expect(titles(page)).to_have_text(["<b>Pets</b>"])
    page.locator("#search").fill("")
    press(page, "Delete <b>Pets</b>")
    page.get_by_role("button", name="Undo").dispatch_event("click", {"detail": 2})  # the end of a double click
    expect(titles(page)).to_have_text(["About cats"])
    expect(page.locator("#welcome")).to_be_visible()
    press(page, "Delete About cats")
    expect(titles(page)).to_have_count(0)
    press(page.locator(".conversation").first, "Undo")
    expect(titles(page)).to_have_text(["<b>Pets</b>"])
    page.reload()
    expect(page.locator(".conversation .open")).to_have_text(["<b>Pets</b>"])


def test_another_user_sees_neither_the_conversation_nor_its_cached_prompt(page, visit, server):
    def cached_tokens():
        state = server.http.get("/dashboard/state")
        assert "secret" not in state.text
        return state.json()["answers"][0]["cached_tokens"]

    ask(page, secret := "My secret. " * 20)
    press(page, "New chat")
    ask(page, secret)
    assert cached_tokens() > 0
    other = visit(server, "chat")
    expect(other.locator("#conversations")).to_have_text("Your conversations will appear here.")
    ask(other, secret)
    assert cached_tokens() == 0


def test_two_tabs_that_write_to_one_conversation_lose_nothing(page, visit, server):
    ask(page, "Start")
    # It hears nothing from the first, as when both write at the same moment.
    other = visit(server, "chat", beside=page, before="window.BroadcastChannel = class { postMessage() {} }")
    press(other, "Start")
    for tab, text in ((page, "Left"), (other, "Right")):
        tab.bring_to_front()
        ask(tab, text)
    page.bring_to_front()
    page.reload()
    expect_messages(page, "Start", "Fine.", "Right", "Fine.")
    press(page, "Previous version")
    expect_messages(page, "Start", "Fine.", "Left", "Fine.")


def test_without_storage_the_chat_works_and_says_so(visit, server, script):
    page = visit(server, "chat", before=BLOCK_STORAGE)
    expect(page.locator("#storage")).to_contain_text("won't let this page store anything")
    assert not page.evaluate(WOULD_ASK_TO_STAY)
    ask(page, "First")
    press(page, "New chat")
    page.get_by_role("button", name="First not saved").click()
    assert page.evaluate(WOULD_ASK_TO_STAY)
    expect_messages(page, "First", "Fine.")


def test_a_conversation_can_be_downloaded(page, script, browser):
    if browser.browser_type.name == "firefox":
        pytest.skip("Playwright is told of no download in an unpatched Firefox")
    script.say("<think>Hm.</think>Fine.")
    ask(page, "First")
    with page.expect_download() as download:
        press(page, "Download as Markdown")
    assert download.value.suggested_filename == "First.md"
    assert download.value.path().read_text() == "# First\n\n## You\n\nFirst\n\n## agent\n\n> Hm.\n\nFine.\n"


def test_a_full_storage_is_reported_and_nothing_is_lost_once_there_is_room(visit, server, script, browser):
    page = visit(server, "chat")
    if browser.browser_type.name == "chromium":  # Firefox is started with its quota
        quota = {"origin": server.url, "quotaSize": QUOTA_BYTES}
        page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    page.evaluate(FILL_STORAGE, 2 * QUOTA_BYTES)
    ask(page, "Old")
    press(page, "New chat")
    page.locator("#prompt").evaluate("field => field.value = 'New ' + Array.from({ length: 50000 }, Math.random)")
    page.locator("#send").click()
    expect(page.locator("#storage")).to_contain_text("storage is full")
    expect(page.locator(DONE)).to_be_visible()
    assert page.evaluate(WOULD_ASK_TO_STAY)
    page.evaluate("new Promise(done => indexedDB.deleteDatabase('filler').onsuccess = done)")
    press(page, "Delete Old")
    expect(page.locator("#storage")).to_be_hidden()
    page.reload()
    expect(page.locator(".user")).to_contain_text("New 0.")


def test_on_a_phone_the_list_takes_the_conversations_place(visit, server, script):
    page = visit(server, "chat", **PHONE)
    script.say("```\n" + "wide " * 60 + "\n```")
    ask(page, "First")
    assert page.evaluate("messages.scrollWidth <= messages.clientWidth")
    press(page, "New chat")
    expect(page.locator("#history")).to_be_hidden()
    press(page, "Conversations")
    press(page, "First")
    expect(page.locator("#history")).to_be_hidden()
    expect(page.locator(".code")).to_be_in_viewport()
    expect(page.locator("#send")).to_be_in_viewport()
