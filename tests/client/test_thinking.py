"""Reasoning is told from the answer, and GLM gets a template though its containers have none."""

import json
from contextlib import closing

import pytest
import tokenizers

import colibri_client
from colibri_client.engine.runner import Runner
from tests.kv.helpers import chat, conversation
from tests.support import tiny

ROLES = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
USER, OBSERVATION, THINK, UNTHINK, CHANNEL, UNCHANNEL = 262, 264, 265, 266, 267, 268


def write_glm(folder, script, first=THINK, added=("<think>", "</think>")):
    """It answers `first` with the script. Like a container, it has no chat template."""
    tiny.write_parrot(folder, script, first=first, **tiny.GLM, vocab_size=280, eos_token_id=[tiny.END, USER])
    tokenizer = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens(ROLES)
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [OBSERVATION], "temperature": 0}))
    return folder


@pytest.mark.slow_variants
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("end", [tiny.END, USER, OBSERVATION])
def test_reasoning_goes_apart_and_can_be_turned_off(sandbox, tmp_path, end):
    folder = write_glm(tmp_path / "m", [*b"abc", UNTHINK, *b"\ndef", end])
    shown = sandbox.client("run", folder, "Hi")
    assert shown.stdout == "def\n"
    assert "Using our own" in shown.stderr
    assert shown.stderr.endswith("\nabc\n")
    cut = sandbox.answer("m", "Hi", "--think", "--max-tokens=2")
    assert "before it had finished reasoning" in sandbox.client("run", "m", "Hi", "--max-tokens=2").stderr
    assert (cut["reasoning"], cut["text"], cut["finish_reason"]) == ("ab", "", "length")
    plain = sandbox.answer("m", "Hi", "--no-think")
    assert (plain["reasoning"], plain["text"], plain["finish_reason"]) == ("", "\ndef", "stop")
    assert sandbox.answer("m", "<think>", "--raw")["text"] == "abc</think>\ndef"
    with colibri_client.load("m") as model:
        pieces = list(model.chat([{"role": "user", "content": "Hi"}], think=True, stop="b"))
    assert ["".join(getattr(piece, part) for piece in pieces) for part in ("reasoning", "text")] == ["abc", "def"]


def test_a_model_may_open_its_own_reasoning(sandbox, tmp_path):
    added = ["<a>", "<b>", "<|channel>", "<channel|>", "thought"]
    folder = write_glm(tmp_path / "m", [CHANNEL, 269, *b"\nab", UNCHANNEL, *b"cd", USER], tiny.TEXT, added)
    (folder / "chat_template.jinja").write_text("<|text|>")
    report = sandbox.answer(folder, "Hi")
    assert (report["reasoning"], report["text"]) == ("ab", "cd")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("think", "start", "end"), [(None, "<|system|>Reasoning Effort: Max", "<think>"), (False, "", "<think></think>")]
)
def test_our_own_template_writes_glms_plain_turns(sandbox, tmp_path, monkeypatch, think, start, end):
    monkeypatch.setattr("colibrid.hub.checkpoint.cached_document", lambda *_: None)
    turns = zip(["system", "user", "assistant", "user"], ["Be brief.", "1\n", " 2 ", "3"], strict=True)
    with closing(Runner(write_glm(tmp_path / "m", []), None, None, None, None)) as runner:
        tokens = runner.template.encode([{"role": role, "content": text} for role, text in turns], think)
        middle = "<|system|>Be brief.<|user|>1\n<|assistant|><think></think>2<|user|>3<|assistant|>"
        assert tokens == runner.tokenizer.encode_raw(f"[gMASK]<sop>{start}{middle}{end}")


def test_the_official_template_is_downloaded_once(sandbox, tmp_path, hub):
    (official := tmp_path / "hub/zai-org/GLM-5.2-FP8").mkdir(parents=True)
    (official / "chat_template.jinja").write_text("<|text|>")
    folder = write_glm(tmp_path / "m", [*b"Ok", USER], tiny.TEXT)
    for _ in range(2):
        shown = sandbox.client("run", folder, "Hi")
        assert (shown.stdout, "Warning" in shown.stderr) == ("Ok\n", False)
    assert hub == ["chat_template.jinja"]


def test_a_chat_passes_reasoning_back_to_a_template_that_keeps_it(sandbox, tmp_path):
    folder = write_glm(tmp_path / "m", [*b"Hm,", UNTHINK, *b"Yes.", USER])
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}{% else %}"
        "<|assistant|><think>{{ m.reasoning_content }}</think>{{ m.content }}{% endif %}{% endfor %}"
        "<|assistant|><think>"
    )
    chat(sandbox, ["Well?"], folder, "--session=notes")
    first = conversation("notes")
    assert first["messages"][-1] == {"role": "assistant", "content": "Yes.", "reasoning": "Hm,"}
    chat(sandbox, ["And?"], "--session=notes")
    assert conversation("notes")["token_ids"][: len(first["token_ids"])] == first["token_ids"]
    with colibri_client.load(folder) as model:  # what it has saved can be given to the library
        assert "".join(piece.text for piece in model.chat([*first["messages"], first["messages"][0]])) == "Yes."
