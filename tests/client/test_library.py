"""The public Python interface."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import colibri_client
from colibri_client import ColibriError
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report
from colibri_client.models import BUILDERS
from colibrid.formats.families import FAMILIES
from tests.support import tiny
from tests.support.sandbox import command, wait_until

HELLO = [{"role": "user", "content": "Hi"}]
PROMPT = [tiny.ROLE, *b"user", tiny.TEXT, *b"Hi", tiny.END, tiny.ROLE, *b"assistant", tiny.TEXT]


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.token_ids]


def test_the_public_names_and_the_families_are_as_documented():
    assert colibri_client.__all__ == ["ColibriError", "connect", "load"]
    assert BUILDERS.keys() == FAMILIES.keys()


def test_a_chat_streams_whole_characters_and_ends_with_its_reason(sandbox, tmp_path):
    with colibri_client.load(tiny.write_parrot(tmp_path / "m", [*"a日🙂z".encode(), tiny.END])) as model:
        pieces = list(model.chat(HELLO))
        assert [(piece.text, piece.finish_reason) for piece in pieces] == [*((c, None) for c in "a日🙂z"), ("", "stop")]
        assert bytes(tokens_of(pieces)).decode() == "a日🙂z"
        cut = list(model.chat(HELLO, max_tokens=6))
        assert ("".join(piece.text for piece in cut), cut[-1].finish_reason, len(tokens_of(cut))) == (
            "a日",
            "length",
            6,
        )
        stopped = list(model.chat(HELLO, stop=["🙂z", "日x"]))
        assert ("".join(piece.text for piece in stopped), stopped[-1].finish_reason) == ("a日", "stop")


def test_greedy_decoding_follows_the_logits(sandbox, small):
    with colibri_client.load(small) as model:
        answer = tokens_of(model.chat(HELLO, max_tokens=40, temperature=0))
        assert len(answer) == 40
        assert model.logits(PROMPT + answer)[len(PROMPT) - 1 : -1].argmax(axis=1).tolist() == answer


def test_a_seed_fixes_the_answer_whatever_came_before_or_runs_beside(sandbox, small):
    def answer(seed, content="Hi"):
        return tokens_of(model.chat([{"role": "user", "content": content}], max_tokens=30, temperature=1, seed=seed))

    with colibri_client.load(small) as model, ThreadPoolExecutor(4) as threads:
        first = answer(1)
        assert answer(2) != first
        answer(1, "Hiking " * 9)
        next(model.chat(HELLO))  # left unfinished
        assert list(threads.map(answer, [1] * 8)) == [first] * 8


def test_limits_are_refused_with_their_numbers(sandbox, small):
    with colibri_client.load(small, context=25) as model:
        with pytest.raises(ColibriError, match="has 26 tokens, and the context holds 25"):
            model.chat([{"role": "user", "content": "12345678"}])
        with pytest.raises(ColibriError, match="has 26 tokens, and the context holds 25"):
            model.logits(range(26))
        for token in (-1, 259, 2**70):
            with pytest.raises(ColibriError, match=f"token id {token} is outside the model's vocabulary of 259"):
                model.logits([1, token])
        with pytest.raises(ColibriError, match="flat sequence of integers"):
            model.logits([[1, 2]])
        assert model.logits([]).shape == (0, 259)
        *_, last = pieces = list(model.chat(HELLO, temperature=0))
        assert (len(PROMPT) + len(tokens_of(pieces)), last.finish_reason) == (26, "length")
    with pytest.raises(ColibriError, match="context must be a whole number from 1 to 1024, not 1025"):
        colibri_client.load(small, context=1025)


def test_closing_leaves_no_thread_mapping_or_attachment(sandbox, small):
    def arenas():
        return Path("/proc/self/maps").read_text().count("colibrid-arena")

    gc.collect()
    sandbox.serve()
    threads, before = threading.active_count(), arenas()
    with colibri_client.load(small, threads=3) as model:
        model.logits([1])
        assert [client["model"] for client in sandbox.status()["clients"]] == ["small"]
        assert arenas() > before
    with pytest.raises(ColibriError, match="closed"):
        model.logits([1])
    assert threading.active_count() <= threads
    assert arenas() == before
    wait_until(lambda: not sandbox.status()["clients"])


@pytest.mark.parametrize("is_warm", [False, True])
def test_read_expert_returns_the_stored_weights(sandbox, small, is_warm):
    sandbox.colibrid("add", small)
    sandbox.colibrid("pull", small, "--name", "q")
    for name in ("small", "q") if is_warm else ():
        with colibri_client.load(name) as model:
            model.logits(tiny.TOKENS)
        wait_until(lambda name=name: sandbox.model_status(name)["experts"]["ram"] == 16)
    stored, moe = tiny.tensors(tiny.CONFIG), "model.layers.1.block_sparse_moe"
    gate, up = np.split(stored[f"{moe}.input_linear.weight"][7], 2)
    with colibri_client.connect() as daemon:
        drives = daemon.status()["drives"]
        exact, rounded = daemon.read_expert("small", layer=1, expert=7), daemon.read_expert("q", 1, 7)
        assert daemon.status()["drives"] == drives  # nothing was read again, and nothing was loaded
        with pytest.raises(ColibriError, match="experts 0 to 7 in layers 0 to 1"):
            daemon.read_expert("q", layer=2, expert=0)
        with pytest.raises(ColibriError, match="too large"):
            daemon.read_expert("q", layer=0, expert=10**30)
    for name, weights in {"gate": gate, "up": up, "down": stored[f"{moe}.output_linear.weight"][7]}.items():
        assert (exact[name].encoding, exact[name].shape, exact[name].data) == ("f32", weights.shape, weights.tobytes())
        assert rounded[name].encoding == "int4-tile-v1"
        assert 0.05 < np.linalg.norm(rounded[name].to_float32() - weights) / np.linalg.norm(weights) < 0.1


@pytest.mark.installed
def test_the_daemon_status_and_the_thin_library_never_load_numba(sandbox, small):
    sandbox.colibrid("add", small)
    sandbox.answer("small", "Hi", "--max-tokens=2")
    thin = (
        "import colibri_client; daemon = colibri_client.connect(); daemon.status();"
        "daemon.read_expert('small', 0, 0)['up'].to_float32()"
    )
    for arguments in (["-c", thin], command("colibrid", "status")):
        imports = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments], capture_output=True, check=True
        ).stderr
        assert b"zmq" in imports.split()
        assert not {b"numba", b"llvmlite", b"tokenizers"} & {*imports.split()}
    mapped = Path(f"/proc/{sandbox.status()['pid']}/maps").read_text()
    assert [name for name in ("uvloop", "lmdb", "numba", "llvmlite") if name in mapped] == ["uvloop", "lmdb"]
    assert sandbox.status() == json.loads(sandbox.colibrid("status", "--json").stdout)


def test_connect_never_starts_a_daemon(sandbox):
    with pytest.raises(ColibriError, match="no daemon is running"):
        colibri_client.connect()


def test_a_forked_child_must_load_for_itself_and_the_parent_goes_on(sandbox, small):
    script = """
import os, sys, colibri_client
model = colibri_client.load(sys.argv[1], threads=2)
expected = model.logits([1, 2])
if os.fork() == 0:
    try:
        model.logits([1, 2])
    except colibri_client.ColibriError as error:
        print(error)
    model = colibri_client.load(sys.argv[1], threads=2)
else:
    os.wait()
print((model.logits([1, 2]) == expected).all())
"""
    refusal, *results = sandbox.run("python", "-c", script, small).stdout.splitlines()
    assert ("doesn't survive a fork" in refusal, results) == (True, ["True", "True"])


def test_threads_share_passes_and_an_answer_that_nobody_reads_is_not_computed(sandbox, small):
    options = {"max_tokens": 200, "ignore_eos": True, "draft": 0, "temperature": 0}
    with closing(Runner(small, None, None, None, None)) as runner, ThreadPoolExecutor(4) as threads:
        unread, reports, sizes, forward = Report(), [Report() for _ in range(4)], [], runner.engine.forward
        paused = runner.generate(PROMPT, options, unread)
        next(paused)
        passes_before = unread.forwards
        runner.engine.forward = lambda chunks, check: sizes.append(len(chunks)) or forward(chunks, check)
        list(threads.map(lambda report: list(runner.generate(PROMPT, options, report)), reports))
        assert (max(sizes) > 1, unread.forwards) == (True, passes_before)
        list(paused)
        assert [report.token_ids for report in reports] == [unread.token_ids] * 4
