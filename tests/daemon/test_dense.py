"""A model with no experts works in every command, and says so where a command is about experts."""

import json

import numpy as np
import pytest

import colibri_client
from tests.support import tiny
from tests.support.api import Server
from tests.support.gguf_files import write_gguf

GREEDY = ("--temperature=0", "--max-tokens=40", "--ignore-eos")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "dense", **tiny.LLAMA)


def answer_of(sandbox, model):
    return sandbox.answer(model, "Hi " * 20, *GREEDY)["token_ids"]


@pytest.mark.slow_variants
@pytest.mark.parametrize("source", ["checkpoint", "pulled", "gguf"])
def test_every_command(sandbox, tmp_path, dense, source):
    sandbox.serve()
    path = write_gguf(dense, tmp_path / "gguf/m.gguf") if source == "gguf" else dense
    sandbox.colibrid("pull" if source == "pulled" else "add", path, "--name=m")
    first = answer_of(sandbox, "m")
    assert len(first) == 40
    assert "llama" in sandbox.colibrid("list").stdout
    for command in (("status",), ("inspect", "m")):
        assert "no experts" in sandbox.colibrid(*command).stdout
    assert json.loads(sandbox.colibrid("inspect", "m", "--json").stdout)["layers"] == []
    assert ": ok" in sandbox.colibrid("verify", "m").stdout

    assert "no experts" in sandbox.colibrid("mirror", "m", tmp_path / "mirror", "--budget=1G", code=1).stderr
    assert "mirrors all of it" in sandbox.colibrid("mirror", "m", tmp_path / "mirror").stderr
    assert "Unloaded m" in sandbox.colibrid("unload", "m").stderr
    assert answer_of(sandbox, "m") == first
    assert [drive["problem"] for drive in sandbox.status()["drives"]] == [None, None]

    sandbox.colibrid("stop")
    again = sandbox.answer("m", "Hi " * 20, *GREEDY)
    assert (again["token_ids"], again["cached_tokens"] > 0) == (first, True)
    sandbox.colibrid("rm", "m")
    assert not sandbox.status()["models"]


@pytest.mark.slow
def test_plan_and_doctor(sandbox, dense):
    sandbox.colibrid("add", dense)
    assert "none: it is a dense model" in sandbox.colibrid("plan", "dense", "--vram=1G").stdout
    planned = json.loads(sandbox.colibrid("plan", dense, "--quant=int4", "--json").stdout)
    assert (planned["fits"], planned["experts"]["total"], planned["read_bytes_per_token"]) == (True, 0, 0)
    assert planned["tokens_per_second"] > 0
    assert "do not fit: the minimum is --ram 3M" in sandbox.colibrid("plan", "dense", "--ram=1M").stdout
    assert f"{dense} reads at" in sandbox.colibrid("doctor").stdout


def test_chat_eval_and_what_needs_experts(sandbox, tmp_path):
    folder = tiny.write_parrot(tmp_path / "m", [*b"Hey", tiny.END], **tiny.LLAMA)
    assert "Hey" in sandbox.client("chat", folder, stdin=b"Hi\n").stdout
    (tmp_path / "text").write_text("Some words. " * 20)
    assert json.loads(sandbox.client("eval", "m", tmp_path / "text", "--json").stdout)["perplexity"] > 1
    assert "has no experts" in sandbox.client("atlas", "m", code=1).stderr
    assert "has no experts" in sandbox.colibrid("pull", folder, "--compress", "--name=z", code=1).stderr
    with colibri_client.connect() as daemon, pytest.raises(colibri_client.ColibriError, match="has no experts"):
        daemon.read_expert("m", 0, 0)


@pytest.mark.parametrize(("flags", "has_int4"), [((), False), (("--quant=int4",), True)])
def test_only_the_int4_preset_rounds_it_to_4_bits(sandbox, hub, tmp_path, flags, has_int4):
    tiny.write_parrot(tmp_path / "hub/acme/small", [*b"Hey", tiny.END], shards=2, **tiny.LLAMA)
    sandbox.colibrid("pull", "acme/small", "--name=m", *flags)
    encodings = json.loads(sandbox.colibrid("inspect", "m", "--json").stdout)["dense_bytes_by_encoding"]
    assert ("int4-tile-v1" in encodings, "int8-tile-v1" in encodings) == (has_int4, True)
    assert sandbox.answer("m", "Hi", "--temperature=0")["text"] == "Hey"


def test_it_shares_a_small_budget_with_a_streamed_model(sandbox, dense, wide):
    sandbox.serve("8M")
    with colibri_client.load(wide) as large:
        alone = large.logits(tiny.TOKENS[:40])
        with colibri_client.load(dense) as small:
            first = small.logits(tiny.TOKENS[:40])
            np.testing.assert_array_equal(large.logits(tiny.TOKENS[:40]), alone)
            np.testing.assert_array_equal(small.logits(tiny.TOKENS[:40]), first)
            assert sandbox.status()["ram"]["used_bytes"] <= 8 << 20
        large.logits(tiny.TOKENS)
        assert not sandbox.model_status("dense")["ram_bytes"]  # once idle, it gives way to experts


def test_it_is_back_after_the_index_is_rebuilt(sandbox, dense):
    sandbox.colibrid("pull", dense, "--name=m")
    first = answer_of(sandbox, "m")
    sandbox.colibrid("stop")
    (sandbox.home / "state/index/data.mdb").write_bytes(b"damaged" * 2000)
    assert answer_of(sandbox, "m") == first


def test_the_api_and_the_dashboards_routes(sandbox, tmp_path):
    server = Server(sandbox, tiny.write_parrot(tmp_path / "m", [*b"Hey", tiny.END], **tiny.LLAMA))
    try:
        assert server.chat(temperature=0).choices[0].message.content == "Hey"
        assert server.metric("colibri_experts", model="m") == 0
        state = server.http.get("/dashboard/state?experts").json()
        assert (state["problem"], state["snapshot"]["layers"]) == (None, [])
        assert server.http.get("/dashboard/atlas?model=m").json()["topics"] == []
    finally:
        server.close()
