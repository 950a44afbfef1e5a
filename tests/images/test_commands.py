"""Images in `run`, `chat`, `batch` and the library."""

import json

import pytest

import colibri_client
from colibrid.common.errors import ColibriError
from tests.images.helpers import asking
from tests.kv.helpers import chat, conversation
from tests.support import towers

FLAGS = ("--max-tokens=12", "--temperature=0")


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / "a phöto.png", tmp_path / "b.jpg"]
    paths[0].write_bytes(towers.png())
    paths[1].write_bytes(towers.encoded(towers.picture(64, 64), "JPEG"))
    return paths


def test_run_chat_and_the_library_give_one_answer(sandbox, seeing, photos):
    first, second = photos
    expected = sandbox.answer(seeing, "What?", "--image", first, "--image", second, *FLAGS)
    assert (
        expected["token_ids"]
        != sandbox.answer(seeing, "What?", "--image", second, "--image", first, *FLAGS)["token_ids"]
    )
    lines = [f"/image {first}", "/undo", f"/image '{first}'", f"/image {second}", "What?", "/save kept"]
    chat(sandbox, lines, seeing)
    assert conversation("kept")["token_ids"][expected["prompt_tokens"] :] == expected["token_ids"]
    with colibri_client.load(seeing) as model:
        pieces = model.chat(asking(first, second.read_bytes(), text="What?"), max_tokens=12, temperature=0)
        assert "".join(piece.text for piece in pieces) == expected["text"]
        with pytest.raises(ColibriError, match="only a user's message or a tool's result"):
            model.chat([{"role": "system", "content": "", "images": [first]}, *asking()])


def test_a_named_conversation_keeps_its_images(sandbox, seeing, photos):
    first = photos[0]
    data = first.read_bytes()
    chat(sandbox, ["What? " * 9, "/retry", "/system Be brief.", "Sure?"], seeing, "--session=kept", "--image", first)
    first.unlink()
    before = conversation("kept")
    sandbox.colibrid("stop")
    report = sandbox.answer(seeing, "Why?", "--session=kept", *FLAGS)
    assert report["cached_tokens"] > before["token_ids"].index(towers.CLOSING)
    assert [each for turn in before["messages"] for each in turn.get("images", [])] == [towers.data_url(data)]
    assert f"]({towers.data_url(data)})" in sandbox.client("export", "kept").stdout
    [stored] = sandbox.home.glob("state/conversations/*/kept.json")
    assert json.loads(stored.read_text())["format"] == 3


@pytest.mark.slow
def test_mistakes_are_named_before_anything_is_computed(sandbox, seeing, small, photos, tmp_path):
    (tmp_path / "text.png").write_text("Hi")
    for model, path, cause in (
        (seeing, tmp_path / "none.png", "none.png: No such file"),
        (seeing, tmp_path, "Is a directory"),
        (seeing, tmp_path / "text.png", "text.png is not a PNG"),
        (small, photos[0], "the model is text-only"),
    ):
        assert cause in sandbox.client("run", model, "--image", path, code=1).stderr
        assert cause in chat(sandbox, [f"/image {path}"], model, code=1).stderr
    assert "--image needs the chat template" in sandbox.client("run", seeing, "--raw", "--image=a", code=2).stderr
    assert "the context holds 50" in sandbox.client("run", seeing, "--image", photos[0], "--context=50", code=1).stderr


@pytest.mark.slow
def test_an_image_that_could_not_be_saved_is_refused_before_its_answer(sandbox, seeing, photos):
    photos[0].write_bytes(towers.png() + bytes(27 << 20))
    said = chat(sandbox, [f"/image {photos[0]}", "Hi"] * 3, seeing, "--session=full", code=1).stderr
    assert "may have 80.0 MiB of images" in said
    assert len(conversation("full")["messages"]) == 4


@pytest.mark.slow
def test_image_tokens_limits_an_images_size(sandbox, seeing, photos):
    def tokens():
        shown = sandbox.answer(seeing, "--image", photos[0], "--show-prompt")
        return shown["token_ids"].count(towers.PLACEHOLDER)

    assert tokens() == 13 * 8
    sandbox.colibrid("set", "seeing", "image_tokens=24")
    assert tokens() == 6 * 3
    chat(sandbox, ["/set image_tokens 7", f"/image {photos[0]}", "Hi"], seeing, "--session=small")
    assert conversation("small")["token_ids"].count(towers.PLACEHOLDER) == 3 * 2


@pytest.mark.slow
def test_batch(sandbox, seeing, photos, tmp_path):
    def line(path):
        content = [{"type": "image_url", "image_url": {"url": towers.data_url(path.read_bytes())}}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0}
        return json.dumps({"custom_id": str(path), "method": "POST", "url": "/v1/chat/completions", "body": body})

    (tmp_path / "in.jsonl").write_text("\n".join(map(line, photos)))
    sandbox.client("batch", seeing, tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    results = [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())]
    answers = {each["custom_id"]: each["response"]["body"]["choices"][0]["message"]["content"] for each in results}
    assert answers == {str(path): sandbox.answer(seeing, "--image", path, *FLAGS)["text"] for path in photos}
