"""Granite as users get it: pulled, quantised, and through an installed package."""

import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

import colibri_client
from tests.real.conftest import GRANITE
from tests.real.measures import compare
from tests.support import worker
from tests.support.sandbox import ROOT, wait_until

pytestmark = pytest.mark.timeout(1200)
QUESTION = (
    "What is the capital of France?",
    "--system=Generation in one sentence.",
    "--temperature=0",
    "--max-tokens=40",
)


def test_it_answers_and_the_next_process_reads_nothing(pulled):
    cold, warm = pulled.answer("granite", *QUESTION), pulled.answer(GRANITE, *QUESTION)
    assert "Paris" in cold["text"]
    assert (warm["text"], warm["finish_reason"], warm["bytes_read"]) == (cold["text"], "stop", 0)


def test_the_default_quantisation_stays_near_the_checkpoint(pulled, granite):
    tokens = Tokenizer.from_file(str(granite / "tokenizer.json")).encode(topics["execmodel"]).ids[:512]
    with colibri_client.load("granite") as rounded, colibri_client.load(granite) as exact:
        agreement, divergence = compare(rounded.logits(tokens), exact.logits(tokens))
    assert agreement > 0.7
    assert divergence < 0.25


def test_the_smallest_budget_gives_the_same_bits_to_two_clients(pulled):
    with colibri_client.load("granite", threads=1, prefill_chunk=1) as model:
        expected = worker.digest(model.logits(worker.TOKENS))
    pulled.colibrid("stop")
    pulled.serve("5M")
    minimum = pulled.client("run", "granite", "Hi", code=1).stderr.split("--ram ")[1].split("`")[0]
    pulled.colibrid("stop")
    pulled.serve(minimum)
    for each in worker.start_together(pulled, ("granite", 1, 7), ("granite", 1, 512)):
        assert worker.digests_of(each) == [expected]
    assert pulled.model_status("granite")["experts"]["ram"] < 32
    pulled.colibrid("stop")


def test_a_quarter_of_it_in_ram_with_a_compressed_mirror_gives_the_same_answer(pulled, tmp_path):
    expected = pulled.answer("granite", *QUESTION)["token_ids"]
    pulled.colibrid("mirror", "granite", mirror := tmp_path / "mirror", "--compress", "--budget=300M")
    pulled.colibrid("stop")
    pulled.serve("195M")
    wait_until(lambda: pulled.model_status("granite")["experts"]["pinned"])
    assert pulled.answer("granite", *QUESTION)["token_ids"] == expected
    assert pulled.drive(mirror)["bytes_read"]
    pulled.colibrid("verify", "granite")
    pulled.colibrid("mirror", "granite", mirror, "--forget")
    shutil.rmtree(mirror)


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_package_chats_outside_the_checkout(pulled, tmp_path, how):
    def run(*arguments, **options):
        return subprocess.run(arguments, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    pulled.colibrid("stop")
    run(sys.executable, "-m", "venv", "venv")
    if how == "wheel":
        run("venv/bin/pip", "wheel", "--quiet", "--no-deps", ROOT)
    run("venv/bin/pip", "install", "--quiet", next(tmp_path.glob("*.whl")) if how == "wheel" else f"git+file://{ROOT}")
    fresh = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert "Paris" in run("venv/bin/colibri-client", "chat", "granite", *QUESTION[1:], input=QUESTION[0], env=fresh)
    run("venv/bin/colibrid", "stop")
