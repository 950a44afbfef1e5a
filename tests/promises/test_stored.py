"""What each release stored opens whole, though it has been moved. These archives never change."""

import json
import os
import tarfile
from contextlib import closing

import lmdb
import numpy as np
import pytest

from colibri_kernels import ARITHMETIC_VERSION
from colibrid.common.errors import ColibriError
from colibrid.formats import downloads
from colibrid.ipc import protocol
from colibrid.kv.files import read_block
from colibrid.storage.files import aligned_memory
from colibrid.storage.index import FORMAT_VERSION, Index
from tests.kv.helpers import answer_once, chat, conversation
from tests.promises.record import ARCHIVES, logits_beside, logits_of
from tests.support.worker import digest


@pytest.fixture(params=sorted(ARCHIVES.glob("stored-by-*")), ids=lambda path: path.name)
def archive(request):
    return request.param


@pytest.fixture
def stored(archive, sandbox, tmp_path):
    with tarfile.open(archive) as files:
        files.extraction_filter = lambda member, _: member  # it is our own
        files.extractall(folder := tmp_path / "stored")
    (folder / "home").rename(sandbox.home)
    assert [model["name"] for model in json.loads(sandbox.colibrid("list", "--json").stdout)["models"]] == [
        "gguf",
        "packed",
        "plain",
    ]
    for name in ("plain", "packed"):
        assert sandbox.colibrid("add", folder / name).stdout == f"{name}\n"
    return folder


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def assert_same_model(found, recorded):
    """A new arithmetic may round otherwise, and so route a few tokens otherwise. It may not misread a weight."""
    errors = np.abs(found - recorded).mean(axis=1) / recorded.std()
    assert np.quantile(errors, 0.9) < 0.02
    assert errors.max() < 0.5


def test_models_give_the_same_bits_until_the_arithmetic_has_a_new_version(sandbox, archive, stored, expected):
    assert downloads.read_metadata(stored / "gguf").source == "acme/tiny:Q4_0"
    sandbox.colibrid("add", stored / "gguf", "--name=downloaded")
    assert sandbox.answer("downloaded", "Hi", "--max-tokens=1", "--ignore-eos")["finish_reason"] == "length"
    recorded = np.load(logits_beside(archive))
    assert {name: digest(logits) for name, logits in recorded.items()} == expected["logits"]
    for name, logits in recorded.items():
        assert_same_model(found := logits_of(name), logits)
        if expected["arithmetic"] >= ARITHMETIC_VERSION:
            assert digest(found) == digest(logits)
    with pytest.raises(AssertionError):  # the bounds tell even two quantisations of one model apart
        assert_same_model(recorded["plain"], recorded["packed"])
    sandbox.colibrid("verify", "packed")


def test_heat_templates_settings_and_mirrors_stay(sandbox, stored, expected):
    layers = json.loads(sandbox.colibrid("inspect", "plain", "--json").stdout)["layers"]
    assert [layer["heat"] for layer in layers] == expected["heat"]
    assert sandbox.client("run", "plain", "Hi", "--show-prompt").stdout.startswith("Own ")
    assert sandbox.status()["ram"]["budget_bytes"] == 64 << 20
    gone = sandbox.model_status("plain")["mirrors"]
    for mirror in gone:
        sandbox.colibrid("mirror", "plain", mirror, "--forget")
    sandbox.colibrid("add", stored / "plain", *(f"--mirror={each}" for each in stored.glob("* mirror")))
    assert sandbox.colibrid("verify", "plain").stdout.count(": ok") == 1 + len(gone) == 3


def test_a_conversation_and_an_atlas_stay(sandbox, expected):
    folder = sandbox.home / "state/conversations"
    (folder / str(expected["uid"])).rename(folder / str(os.getuid()))
    assert conversation("notes") == expected["conversation"]
    assert "2 messages" in chat(sandbox, ["More"], "--session=notes").stderr
    sandbox.colibrid("stop")
    with closing(Index(sandbox.home / "state/index")) as index:
        topics = index.atlas("plain", expected["uid"]).topics
    assert {(topic.tokens, len(topic.counts)) for topic in topics} == {(16, 2 * 8)}
    assert "code" in [topic.name for topic in topics]


@pytest.mark.usefixtures("stored")
def test_kv_files_match_their_rows(sandbox):
    sandbox.colibrid("stop")
    with closing(Index(sandbox.home / "state/index")) as index:
        blocks = index.kv_blocks()
    assert len(blocks) == len(list(sandbox.home.rglob("*.coli_kv"))) >= 2
    for block in blocks:
        read_block(sandbox.home / "state/kv", block, aligned_memory(block.nbytes))


def test_kv_state_is_reused(expected):
    if (os.getuid(), ARITHMETIC_VERSION) != (expected["uid"], expected["arithmetic"]):
        pytest.skip("a block's key holds its user and its arithmetic")
    report = answer_once("plain", expected["prompt"], max_tokens=16)
    assert (report.cached_tokens, report.token_ids) == (2 * protocol.KV_BLOCK_TOKENS, expected["answer"])


def test_a_newer_index_is_refused_and_left_alone(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as env, env.begin(env.open_db(b"meta"), write=True) as transaction:
        transaction.put(b"version", b"%d" % (FORMAT_VERSION + 1))
    before = (tmp_path / "data.mdb").read_bytes()
    with pytest.raises(ColibriError, match="Upgrade colibrid"):
        Index(tmp_path)
    assert (tmp_path / "data.mdb").read_bytes() == before


def test_state_that_was_stored_before_windows_were_freed_is_reused(sandbox, tmp_path):
    """colibrid 0.1.0 pulled a tiny Gemma, and answered a prompt that is several windows long."""
    with tarfile.open(ARCHIVES / "gemma-of-0.1.0.tar.xz") as files:
        files.extraction_filter = lambda member, _: member
        files.extractall(folder := tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    if (os.getuid(), ARITHMETIC_VERSION) != (expected["uid"], 1):
        pytest.skip("a block's key holds its user and its arithmetic")
    (folder / "home").rename(sandbox.home)
    sandbox.colibrid("add", folder / "gemma")
    report = sandbox.answer("gemma", expected["prompt"], "--raw", "--temperature=0", "--max-tokens=16", "--ignore-eos")
    assert (report["cached_tokens"], report["token_ids"]) == (5 * protocol.KV_BLOCK_TOKENS, expected["answer"])
