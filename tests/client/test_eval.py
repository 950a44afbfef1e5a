"""`eval`, against the same figures worked out from whole logits."""

import io
import json

import numpy as np
import pytest

import colibri_client
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.evaluation.perplexity import windows_of
from tests.support import tiny
from tests.support.api import tokenizer_with

TEXT = "Ein Bär <|end|> 说:\nhello, hello!\n" * 50


def log_probabilities(model, windows):
    with colibri_client.load(model) as loaded:
        logits = np.concatenate([loaded.logits(each)[len(each) // 2 : -1] for each in windows]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("context", [101, 900])
def test_the_figures_are_right(sandbox, tmp_path, small, context):
    (path := tmp_path / "a text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    sandbox.colibrid("pull", small, "--name=rounded")
    arguments = ("eval", "rounded", path, f"--context={context}", "--json")
    found = json.loads(sandbox.client(*arguments, "--against", small).stdout)
    data = TEXT.encode()
    windows = [list(data[start : start + context]) for start in range(0, len(data) - context + 1, context)]
    ours, theirs = log_probabilities("rounded", windows), log_probabilities(small, windows)
    wanted = (np.arange(len(ours)), [token for each in windows for token in each[context // 2 + 1 :]])
    assert (found["scored_tokens"], found["perplexity"]) == (len(ours), pytest.approx(np.exp(-ours[wanted].mean())))
    assert found["against"] == {
        "model": "small",
        "perplexity": pytest.approx(np.exp(-theirs[wanted].mean())),
        "kl_divergence": pytest.approx((np.exp(theirs) * (theirs - ours)).sum(1).mean()),
        "top_1_agreement": pytest.approx((ours.argmax(1) == theirs.argmax(1)).mean()),
    }
    alone = json.loads(sandbox.client(*arguments, "--windows=1").stdout)
    assert (alone["against"], alone["scored_tokens"]) == (None, (context - 1) // 2)


def test_a_large_text_is_read_a_piece_at_a_time():
    text = io.StringIO("x" * (1 << 24))
    text.name = "large.txt"
    assert len(next(windows_of(text, Tokenizer(tiny.documents()), 512, lambda _: None))) == 512
    assert text.tell() < 1 << 20


def test_bad_input_is_named(sandbox, tmp_path, small):
    path = tmp_path / "text"
    assert "text" in sandbox.client("eval", small, path, code=1).stderr
    for data, cause in ((b"", "has 0 tokens"), ("Hello".encode("utf-16"), "not UTF-8")):
        path.write_bytes(data)
        assert cause in sandbox.client("eval", small, path, code=1).stderr
    path.write_text("Hello there")
    assert "5 tokens scored" in sandbox.client("eval", small, path).stdout
    other = tiny.write_model(tmp_path / "other", vocab_size=272)
    tokenizer_with(["there"]).save(str(other / "tokenizer.json"))
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace('"special": true', '"special": false')
    )
    assert "don't match" in sandbox.client("eval", small, path, "--against", other, code=1).stderr
