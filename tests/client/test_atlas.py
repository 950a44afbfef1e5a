import json
import sys

import numpy as np
import pytest

from colibri_client.atlas.affinity import affinities, specialists
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from tests.daemon.test_service import ALICE, BOB, GROUP, as_root, guest  # noqa: F401  (a fixture)
from tests.support.sandbox import command, wait_until


def topic(name, tokens, counts):
    return protocol.Topic(name, tokens, np.array(counts, "<u2").tobytes())


def test_affinity_is_a_share_whatever_the_lengths_and_one_choice_makes_no_specialist():
    topics = [topic("a", 1000, [500, 900, 0, 0]), *(topic(name, 100, [50, 0, 0, name == "b"]) for name in "bcde")]
    shares = affinities(topics)
    assert np.allclose(shares[:, 0], 0.2)
    assert np.allclose(shares.sum(axis=0), [1, 1, 0, 1])
    assert specialists(shares) == [[1], [], [], [], []]


def test_it_counts_every_choice_and_leaves_heat_and_state_alone(sandbox, wide):
    sandbox.serve("8M")
    sandbox.answer(wide, "Hello", "--max-tokens=20", "--ignore-eos", "--no-prompt-cache")
    before = sandbox.ask(protocol.Inspect("wide"))
    summary = json.loads(sandbox.client("atlas", "wide", "--tokens=40", "--json").stdout)
    after = sandbox.ask(protocol.Inspect("wide"))
    assert (after.heat, after.heat_tokens) == (before.heat, before.heat_tokens)
    assert not sandbox.ask(protocol.ListKV()).prefixes
    assert {"code", "SQL", "maths", "law", "poetry", "Chinese"} < {each["name"] for each in summary["topics"]}

    sandbox.colibrid("stop")
    sandbox.serve()
    counts = np.array([np.frombuffer(each.counts, "<u2") for each in sandbox.ask(protocol.ReadAtlas("wide")).topics])
    assert (counts.reshape(12, 2, 8).sum(axis=2) == 2 * 40).all()
    assert len(np.unique(counts, axis=0)) == 12
    sandbox.colibrid("rm", "wide")
    sandbox.colibrid("add", wide)
    assert not sandbox.ask(protocol.ReadAtlas("wide")).topics


def test_own_texts_work_as_people_save_them_and_bad_ones_lose_nothing(sandbox, small, tmp_path):
    text, files = "Ein kurzer Text über Bienen.\n" * 60, [tmp_path / name for name in ("clean.txt", "蜜蜂 [red] 1.md")]
    files[0].write_text(text)
    files[1].write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert "蜜蜂 [red] 1" in sandbox.client("atlas", small, *files, "--no-built-in").stdout
    atlas = sandbox.ask(protocol.ReadAtlas("small"))
    assert [each.tokens for each in atlas.topics] == [len(text.encode())] * 2  # more than the context holds
    assert atlas.topics[0].counts == atlas.topics[1].counts
    for name, content, cause in [
        ("bad.txt", b"\xff\xfe", "is not UTF-8"),
        ("bad.txt", "text".encode("utf-16-le"), "is not UTF-8"),
        ("bad.txt", b" \n", "is empty"),
        ("bad.txt", b"short", "has 5 tokens"),
        ("clean.md", b"text", "would both be the topic 'clean'"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert cause in sandbox.client("atlas", small, files[0], tmp_path / name, code=1).stderr
    assert "2 to 48 topics, not 1" in sandbox.client("atlas", small, files[0], "--no-built-in", code=1).stderr
    for number, counts in ((0, [1] * 15), (1, [1] * 16)):
        with pytest.raises(ColibriError, match="not the next topic"):
            sandbox.ask(protocol.SaveTopic("small", topic("a", 1, counts), number, True))
    assert sandbox.ask(protocol.ReadAtlas("small")) == atlas


@pytest.mark.slow
@as_root
def test_a_member_sees_their_own_atlas_or_else_the_daemons(sandbox, guest):  # noqa: F811
    alice, bob = guest(ALICE, GROUP), guest(BOB, GROUP)
    sandbox.ask(protocol.SaveTopic("small", topic("public", 1, [0] * 16), 0, True))
    alice("connect().ask(protocol.SaveTopic('small', protocol.Topic('hers', 1, bytes(32)), 0, True), protocol.Done)")
    name = "connect().ask(protocol.ReadAtlas('small'), protocol.Atlas).topics[0].name"
    assert (alice(name), bob(name), sandbox.ask(protocol.ReadAtlas("small")).topics[0].name) == (
        "hers",
        "public",
        "public",
    )


def test_web_opens_the_page_in_a_browser(sandbox, small, tmp_path, monkeypatch):
    browser, seen = tmp_path / "browser", tmp_path / "seen"
    fetch = "urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read()"
    browser.write_text(
        f"#!{sys.executable}\nimport sys, urllib.request\npage = {fetch}\nopen({str(seen)!r}, 'wb').write(page)"
    )
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    sandbox.spawn(command("colibri-client", "web", small, "--port=0"))
    wait_until(lambda: seen.exists() and b"<title>colibrid</title>" in seen.read_bytes())
