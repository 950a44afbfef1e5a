"""Registering models, refusing broken ones, and sharing the budget between them."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import colibri_client
from colibri_client import ColibriError
from colibrid.common.sizes import MIB
from colibrid.formats import folders
from colibrid.formats.converted import METADATA_FILE
from colibrid.formats.folders import read_manifest
from colibrid.formats.safetensors import read_shard
from tests.support import tiny, worker
from tests.support.sandbox import wait_until

SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def warm_up(model):
    with colibri_client.load(model) as loaded:
        return loaded.logits(tiny.TOKENS)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, shard, has_index):
    folder = tiny.write_model(tmp_path, shards=3)
    (folder / shard).unlink()
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ColibriError, match=f"{shard} is missing"):
        read_manifest(folder)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], r"is cut short: it has \d+ bytes of \d+"),
        (lambda data: data[:100], "is cut short: it has 100 bytes"),
        (lambda data: b"", r"\(0 bytes\) is not a safetensors file"),
        (lambda data: b"PK\x03\x04" + data, r"\(\d+ bytes\) is not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "is I32"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "has .* doesn't fit its shape"),
    ],
)
def test_a_damaged_shard_is_refused_at_add_and_at_load(sandbox, tmp_path, damage, cause):
    shard = tiny.write_model(tmp_path / "m", shards=3) / SHARDS[1]
    warm_up(shard.parent)
    shard.write_bytes(damage(shard.read_bytes()))
    assert re.search(f"{shard} {cause}", sandbox.colibrid("add", shard.parent, code=1).stderr)
    with pytest.raises(ColibriError, match=f"{shard} {cause}"):
        colibri_client.load("m")


def test_a_config_that_we_cannot_follow_is_refused(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    for change, cause in [
        ({"model_type": "mamba"}, '"mamba" is not supported. Supported families: bert, deepseek_v3'),
        ({"num_local_experts": 9}, "config.json says 9 experts"),
        ({"num_hidden_layers": 3}, "holds model.layers.2.block_sparse_moe.input_linear.weight"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"intermediate_size": 128}, r"\(96, 64\), but config.json calls for \(128, 64\)"),
        ({"num_key_value_heads": 4}, "k_proj.weight has the shape"),
        ({"num_key_value_heads": 3}, "divide evenly"),
        ({"num_experts_per_tok": 9}, "from 1 to 8, not 9"),
        ({"hidden_act": "gelu"}, "sets hidden_act to .gelu."),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
    ]:
        (folder / "config.json").write_text(json.dumps(tiny.CONFIG | change))
        with pytest.raises(ColibriError, match=cause):
            colibri_client.load(folder)
    for text, cause in [("{", "config.json: Input data was truncated"), ('{"a":' + "[" * 10**6, "nested too deeply")]:
        (folder / "config.json").write_text(text)
        with pytest.raises(ColibriError, match=cause):
            colibri_client.load(folder)
    folder = tiny.write_model(tmp_path / "n", edit=lambda found: found.pop("model.layers.1.self_attn.o_proj.weight"))
    with pytest.raises(ColibriError, match=r"calls for model\.layers\.1\.self_attn\.o_proj\.weight, and none"):
        colibri_client.load(folder)


def test_add_registers_nothing_that_will_not_load(sandbox, tmp_path, small):
    sandbox.colibrid("add", small, "--name=m")
    before = sandbox.status()["models"]
    (tiny.write_model(tmp_path / "tokenizer") / "tokenizer.json").write_text("{}")
    for arguments, cause in [
        ([tiny.write_model(tmp_path / "heads", num_key_value_heads=3), "--name=n"], "not added: .*divide evenly"),
        ([tmp_path / "tokenizer"], "not added: .*tokenizer.json"),
        ([small, "--name=n", "--mirror", small], "own folder"),
    ]:
        assert re.search(cause, sandbox.colibrid("add", *arguments, code=1).stderr)
    assert sandbox.status()["models"] == before


def test_a_mirror_that_is_added_as_a_model_is_not_its_own_mirror(sandbox, tmp_path, small):
    sandbox.colibrid("pull", small, "--name=m")
    sandbox.colibrid("mirror", "m", first := tmp_path / "first")
    sandbox.colibrid("add", first, "--mirror", second := shutil.copytree(first, tmp_path / "second"))
    assert sandbox.model_status("first")["mirrors"] == [str(second)]
    assert sorted(sandbox.model_status("m")["mirrors"]) == [str(first), str(second)]


def test_one_missing_expert_is_named_at_once(tmp_path):
    name = "model.layers.1.mlp.experts.6.up_proj.weight"
    with pytest.raises(ColibriError, match=f"holds {name}"):
        read_manifest(tiny.write_model(tmp_path, edit=lambda weights: weights.pop(name), **tiny.QWEN3))


def test_a_budget_below_the_minimum_names_one_that_works(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", vocab_size=10_000, **tiny.WIDE)
    sandbox.serve("9M")
    [minimum] = re.findall(r"--ram (\d+M)", sandbox.client("run", folder, "Hi", code=1).stderr)
    assert (minimum, sandbox.status()["ram"]["used_bytes"]) == ("11M", 0)
    sandbox.colibrid("stop")
    sandbox.serve(minimum)
    with colibri_client.load(folder) as model:
        assert model.logits([1]).shape == (1, 10_000)
        with pytest.raises(ColibriError, match=r"at least 12\.1 MiB beside the other models in use"):
            colibri_client.load(tiny.write_model(tmp_path / "second"))


def test_a_read_only_hub_cache_saved_on_windows_loads_as_it_is(sandbox, tmp_path, small):
    cache = tmp_path / "模型 cache/models--acme--Tiny-MoE"
    snapshot, blobs = cache / "snapshots/abc123", shutil.copytree(small, cache / "blobs")
    snapshot.mkdir(parents=True)
    for blob in list(blobs.iterdir()):
        if blob.suffix == ".json":
            blob.write_bytes(b"\xef\xbb\xbf" + blob.read_bytes().replace(b"\n", b"\r\n"))
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.rename(blobs / blob.name[::-1]).name}")
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("abc123")
    for path in listing(cache):
        path.chmod(0o555)
    before = listing(cache)
    assert sandbox.colibrid("add", cache).stdout == sandbox.colibrid("add", snapshot).stdout == "tiny-moe\n"
    assert (warm_up("tiny-moe") == warm_up(small)).all()
    assert sandbox.answer("tiny-moe", "Hi", "--max-tokens=1")["prompt_tokens"] == 20
    assert "Its files stay" in sandbox.colibrid("rm", "tiny-moe").stderr
    assert listing(cache) == before


def test_the_names_and_config_that_current_transformers_writes_load_too(sandbox, tmp_path, small):
    def rename(weights):
        for name in list(weights):
            new = name.replace("input_linear.weight", "experts.gate_up_proj").replace("router.layer", "router")
            weights[new.replace("output_linear.weight", "experts.down_proj")] = weights.pop(name)

    rope = {"rope_theta": 2.0, "rope_parameters": {"rope_type": "default", "rope_theta": 5000}}
    assert (warm_up(tiny.write_model(tmp_path / "m", edit=rename, **rope)) == warm_up(small)).all()


def test_two_paths_to_the_same_files_share_one_cache(sandbox, tmp_path, small):
    linked = shutil.copytree(small, tmp_path / "linked", copy_function=os.link)
    warm_up(small)
    assert sandbox.answer(linked, "Hi", "--max-tokens=3")["bytes_read"] == 0
    assert re.search("small +the same as linked", sandbox.colibrid("status").stdout)


def test_replaced_weights_are_never_mixed_with_cached_ones(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    with colibri_client.load(folder) as model:
        tiny.write_model(folder, seed=1)
        with pytest.raises(ColibriError, match="has changed since the model was loaded"):
            model.logits(tiny.TOKENS)
        with pytest.raises(ColibriError, match=r"damaged or different.*verify MODEL --accept"):
            warm_up("m")
    sandbox.colibrid("verify", "m", "--accept")
    assert np.array_equal(warm_up("m"), warm_up(tiny.write_model(tmp_path / "fresh", seed=1)))


def test_a_shard_cut_short_while_serving_fails_that_request_alone(sandbox, tmp_path, small):
    folder = tiny.write_model(tmp_path / "m")
    with colibri_client.load(folder) as model:
        os.truncate(folder / "model.safetensors", 5000)
        with pytest.raises(ColibriError, match=r"model\.safetensors is cut short: it has 5000 bytes"):
            model.logits(tiny.TOKENS)
    assert warm_up(small).any()


@pytest.mark.slow
def test_two_models_with_different_expert_sizes_trade_the_whole_budget(sandbox, tmp_path, wide):
    other = tiny.write_model(tmp_path / "other", seed=1, intermediate_size=2600)
    sandbox.serve("15M")
    expected = {}
    for folder, resting, experts in [(wide, None, 12), (other, "wide", 6), (wide, "other", 12), (other, "wide", 6)]:
        with colibri_client.load(folder) as model:
            digest = worker.digest(model.logits(worker.TOKENS))
        assert expected.setdefault(folder.name, digest) == digest
        assert sandbox.status()["ram"]["used_bytes"] <= 14 * MIB
        assert sandbox.model_status(folder.name)["experts"]["ram"] == experts
        assert resting is None or sandbox.model_status(resting)["ram_bytes"] == 0
    together = worker.start_together(sandbox, ("wide", 3, 7), ("other", 3, 7))
    assert [set(worker.digests_of(each)) for each in together] == [{expected["wide"]}, {expected["other"]}]


@pytest.mark.slow
def test_models_that_both_stay_attached_trade_slabs_by_heat(sandbox, tmp_path, wide):
    other = tiny.write_model(tmp_path / "other", seed=1, intermediate_size=2600)
    sandbox.serve("15M")
    with colibri_client.load(wide, prefill_chunk=4) as first, colibri_client.load(other, prefill_chunk=4) as second:
        for busy, held in [(first, [0, 10]), (second, [5, 0])] * 2:
            busy.logits(tiny.TOKENS)
            assert [model["experts"]["ram"] for model in sandbox.status()["models"]] == held


def test_unload_and_rm_refuse_while_a_client_is_attached(sandbox, small):
    with colibri_client.load(small) as model:
        model.logits([1])
        for verb in ("unload", "rm"):
            assert f"in use by process {os.getpid()}" in sandbox.colibrid(verb, "small", code=1).stderr
        assert f"pid {os.getpid()} on small" in sandbox.colibrid("status").stdout
    wait_until(lambda: re.search(r"small +█+ +16/16", sandbox.colibrid("status").stdout))
    sandbox.colibrid("unload", "small")
    assert sandbox.status()["ram"]["used_bytes"] == 0
    assert re.search(rf"small +granitemoe +f32 +1\.\d MiB +{small}", sandbox.colibrid("list").stdout)


def test_names(sandbox, tmp_path, small):
    namesake = tiny.write_model(tmp_path / "[red]/small")
    assert [sandbox.colibrid("add", path).stdout for path in (small, namesake, small)] == [
        "small\n",
        "small-2\n",
        "small\n",
    ]
    assert "already names" in sandbox.colibrid("add", namesake, "--name=small", code=1).stderr
    assert "can't be a model's name" in sandbox.colibrid("add", small, "--name=../up", code=1).stderr
    assert sandbox.colibrid("add", small, "--name=модель:1b").stdout == "модель:1b\n"
    assert "[red]/small" in sandbox.colibrid("list").stdout
    assert "has no config.json" in sandbox.colibrid("add", tmp_path, code=1).stderr


def test_a_template_can_be_given_for_a_model_without_one(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    (folder / "tokenizer_config.json").unlink()
    assert "no chat template" in sandbox.client("run", folder, "Hi", code=1).stderr
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}\r\n")
    sandbox.colibrid("add", folder, "--chat-template", tmp_path / "mine.jinja")
    sandbox.colibrid("add", folder)  # keeps it
    assert sandbox.answer(folder, "Hi", "--max-tokens=1")["prompt_tokens"] == len("Q:\nHi")
    (tmp_path / "empty").touch()
    sandbox.colibrid("add", folder, "--chat-template", tmp_path / "empty")
    assert "no chat template" in sandbox.client("run", folder, "Hi", code=1).stderr
    (tmp_path / "mine.jinja").write_text("{% if")
    assert "line 1" in sandbox.colibrid("add", folder, "--chat-template", tmp_path / "mine.jinja", code=1).stderr
    (folder / "tokenizer.json").unlink()
    sandbox.colibrid("verify", "m", "--accept")
    assert "has no tokenizer.json" in sandbox.colibrid("add", folder).stderr
    shutil.rmtree(folder)
    assert "already gone" in sandbox.colibrid("rm", "m").stderr


def test_the_cache_of_replaced_files_is_given_back(sandbox, tmp_path):
    for _ in range(3):
        warm_up(tiny.write_model(tmp_path / "m"))
    assert sandbox.status()["ram"]["used_bytes"] == sandbox.model_status("m")["ram_bytes"]


def test_a_file_name_that_is_not_utf8_is_an_error_and_no_hang(sandbox, tmp_path):
    (tiny.write_model(tmp_path / "m") / os.fsdecode(b"caf\xe9.safetensors")).touch()
    assert "name is not UTF-8" in sandbox.colibrid("add", tmp_path / "m", code=1).stderr


def test_a_pulled_model_with_damaged_metadata_can_still_be_removed(sandbox, small):
    sandbox.colibrid("pull", small)
    (sandbox.home / "models/small" / METADATA_FILE).write_text("{")
    assert "Its files stay in" in sandbox.colibrid("rm", "small").stderr
    assert not sandbox.status()["models"]


def test_another_version_of_the_readers_indexes_a_model_again(small, monkeypatch):
    manifest = folders.read_manifest(small)
    assert folders.is_current(manifest)
    monkeypatch.setattr(folders, "READER_VERSION", folders.READER_VERSION + 1)
    assert not folders.is_current(manifest)


def test_a_moved_model_keeps_its_name_and_a_path_finds_it(sandbox, tmp_path, small):
    sandbox.colibrid("pull", small, "--name=m", f"--to={tmp_path / 'old'}")
    shutil.copytree(tmp_path / "old", new := tmp_path / "new")
    sandbox.colibrid("add", new, "--name=m", code=1)
    shutil.rmtree(tmp_path / "old")
    (tmp_path / "old").mkdir()  # as a mount point stays
    sandbox.colibrid("add", small, "--name=m", code=1)
    assert sandbox.colibrid("add", new).stdout == "m\n"
    sandbox.colibrid("add", new, "--name=twin")
    assert "no model is named" in sandbox.colibrid("rm", "", cwd=new, code=1).stderr
    assert sandbox.model_status("m")["pulled_from"] == str(small)
    assert "m, twin" in sandbox.colibrid("unload", new, code=1).stderr
    sandbox.colibrid("rm", "twin")
    assert "Removed m. Its files stay" in sandbox.colibrid("rm", "new", cwd=tmp_path).stderr


def test_a_header_may_have_null_for_its_metadata(tmp_path):
    (shard := tmp_path / "a.safetensors").write_bytes((21).to_bytes(8, "little") + b'{"__metadata__":null}')
    assert read_shard(shard).metadata == {}


def test_a_model_that_will_not_load_is_not_left_registered(sandbox, tmp_path):
    config = tiny.write_model(tmp_path / "wrong") / "config.json"
    config.write_text(config.read_text().replace('"hidden_size": 64', '"hidden_size": 32'))
    assert "can't load wrong" in sandbox.client("run", config.parent, "Hi", code=1).stderr
    (template := tiny.write_model(tmp_path / "m") / "chat_template.jinja").write_text("{% if %}")
    assert "line 1 of the chat template" in sandbox.colibrid("add", template.parent, code=1).stderr
    assert sandbox.status()["models"] == []
    (tmp_path / "own.jinja").write_text(tiny.TEMPLATE)
    for flags in (["--chat-template", tmp_path / "own.jinja"], []):
        assert sandbox.colibrid("add", template.parent, *flags).stdout == "m\n"
