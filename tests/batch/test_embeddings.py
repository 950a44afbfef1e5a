"""Lines for models that embed or rerank."""

import os
import signal
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.batch.support import request, text
from tests.support.api import Server
from tests.support.encoders import EMBEDDERS, QUERY, RERANKERS, TEXTS, VOCABULARY
from tests.support.sandbox import is_running, wait_until


def line(name, url="/v1/embeddings", **body):
    return {"custom_id": str(name), "url": url, "body": body}


def bodies(results):
    found = {result["custom_id"]: result["response"]["body"] for result in results}
    assert len(found) == len(results)
    return found


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["mean", "qwen3", "sigmoid"])
def test_lines_share_passes_and_each_is_what_the_server_gives(sandbox, batch, tmp_path, kind):
    batch.model = (EMBEDDERS | RERANKERS)[kind](tmp_path / "m")
    if kind in RERANKERS:
        lines = [line(n, "/v1/rerank", query=QUERY, documents=TEXTS[: n + 1]) for n in range(4)]
    else:
        lines = [line(n, input=text(9, n)) for n in range(3)] + [line(3, input=TEXTS[:2], encoding_format="base64")]
    batch.write([*lines, request("chat")])
    summary = batch.summary()
    assert (summary["answered"], summary["failed"], summary["forwards"]) == (4, 1, 1)
    found = bodies(batch.results)
    assert f"m answers {lines[0]['url']}" in found["chat"]["error"]["message"]
    with closing(Server(sandbox, batch.model)) as server:
        for each in lines:
            assert found[each["custom_id"]] == server.http.post(each["url"], json=each["body"]).json()


def test_a_line_that_spoils_its_pass_fails_alone(batch, tmp_path):
    batch.model = EMBEDDERS["mean"](tmp_path / "m")
    weights = load_file(batch.model / "model.safetensors")
    [table] = (values for name, values in weights.items() if "word_embeddings" in name)
    table[VOCABULARY.index("!")] = np.nan
    save_file(weights, batch.model / "model.safetensors")
    batch.write([line("a", input="a"), line("bad", input="!"), line("b", input="b")])
    batch.run()
    statuses = {result["custom_id"]: result["response"]["status_code"] for result in batch.results}
    assert statuses == {"a": 200, "bad": 500, "b": 200}


def test_lines_that_a_dying_daemon_interrupts_are_tried_again(sandbox, batch, tmp_path):
    batch.model = EMBEDDERS["mean"](tmp_path / "m")
    batch.write([line(n, input=text(30, n)) for n in range(200)])
    expected = bodies(batch.to_stdout())
    daemon = sandbox.status()["pid"]
    process = batch.start("--parallel=1")
    wait_until(lambda: batch.written)
    os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon))
    assert process.wait() == 0
    assert "Started the daemon" in batch.log.read_text()
    assert bodies(batch.results) == expected
