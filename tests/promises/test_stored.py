"""What each release stored opens whole, though it has been moved. These archives never change."""

import json
import os
import shutil
from contextlib import closing

import lmdb
import pytest

from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.formats import downloads
from colibrid.index import FORMAT_VERSION, Index
from tests.kv.helpers import answer_once, chat, conversation
from tests.promises.record import ARCHIVES, PROMPT
from tests.support.worker import digest_of


@pytest.fixture(params=["0.1.0"])
def stored(request, sandbox, tmp_path):
    shutil.unpack_archive(ARCHIVES / f"stored-by-{request.param}.tar.xz", folder := tmp_path / "stored", filter="data")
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


def test_models_give_the_same_bits_until_the_arithmetic_has_a_new_version(sandbox, stored, expected):
    assert downloads.read_label(stored / "gguf").source == "acme/tiny:Q4_0"
    assert {name: digest_of(name) for name in ("plain", "packed")} == expected["logits"]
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


def test_kv_state_is_reused(expected):
    if os.getuid() != expected["uid"]:
        pytest.skip("a block's key holds its user, and these are another's")
    report = answer_once("plain", PROMPT, max_tokens=16)
    assert (report.cached_tokens, report.token_ids) == (2 * protocol.KV_BLOCK_TOKENS, expected["answer"])


def test_a_newer_index_is_refused_and_left_alone(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as env, env.begin(env.open_db(b"meta"), write=True) as transaction:
        transaction.put(b"version", b"%d" % (FORMAT_VERSION + 1))
    before = (tmp_path / "data.mdb").read_bytes()
    with pytest.raises(ColibriError, match="Upgrade colibrid"):
        Index(tmp_path)
    assert (tmp_path / "data.mdb").read_bytes() == before
