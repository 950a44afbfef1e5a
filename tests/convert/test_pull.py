import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors import safe_open

import colibri_client
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.convert import writer
from colibrid.convert.pull import pull
from colibrid.formats.folders import read_manifest
from colibrid.formats.safetensors import Entry, encode_header
from tests.support import tiny
from tests.support.sandbox import command

INT4, INT8 = "int4-tile-v1", "int8-tile-v1"


def values_of(manifest, tensor):
    stored = np.fromfile(f"{manifest.folder}/{tensor.file}", np.uint8, tensor.nbytes, offset=tensor.offset)
    return ENCODINGS[tensor.encoding].decode(stored, tensor.shape)


@pytest.mark.parametrize("source", ["f32", "bf16", "odd-f16", "mixtral", "olmoe", "qwen3"])
@pytest.mark.parametrize(
    ("quant", "experts", "attention"), [("int4-experts", INT4, INT8), ("int4", INT4, INT4), ("int8", INT8, INT8)]
)
def test_every_tensor_gets_its_presets_encoding_and_keeps_its_values(tmp_path, source, quant, experts, attention):
    checkpoint = tiny.write_model(tmp_path / "source", **tiny.REFERENCES[source])
    pull(checkpoint, quant, tmp_path / "out")
    before, after = read_manifest(checkpoint), read_manifest(tmp_path / "out")
    wanted = {
        "norm": "f32",
        "router": "f32",
        ".gate.": "f32",
        "_proj": attention,
        "embed_tokens": INT8,
        "lm_head": INT8,
    }
    pairs = [
        (old, after.dense[name], next(wanted[key] for key in wanted if key in name))
        for name, old in before.dense.items()
    ]
    for old, new in zip(before.experts, after.experts, strict=True):
        gate, up, down = new.matrices.values()
        assert (gate.offset % 4096, up.offset, down.offset) == (0, gate.offset + gate.nbytes, up.offset + up.nbytes)
        pairs += [(old.matrices[name], tensor, experts) for name, tensor in new.matrices.items()]
    for old, new, encoding in pairs:
        exact = values_of(before, old)
        assert new.encoding == encoding
        assert np.linalg.norm(values_of(after, new) - exact) <= {"f32": 0, INT8: 0.007, INT4: 0.1}[
            encoding
        ] * np.linalg.norm(exact)
    for shard in (tmp_path / "out").glob("*.safetensors"):
        with safe_open(shard, "numpy") as opened:
            assert opened.get_tensor(opened.keys()[0]).size


def test_quantised_logits_are_close_in_the_order_of_their_precision(sandbox, small):
    errors = []
    with colibri_client.load(small) as exact:
        expected = exact.logits(tiny.TOKENS)
    for quant in ("int8", "int4-experts", "int4"):
        with colibri_client.load(
            sandbox.colibrid("pull", small, "--quant", quant, "--name", quant).stdout.strip()
        ) as model:
            errors.append(np.median(np.abs(model.logits(tiny.TOKENS) - expected)) / expected.std())
    assert 0 < errors[0] < 0.02 < errors[1] < errors[2] < 0.3


def test_the_result_depends_on_the_weights_alone(tmp_path, monkeypatch, small):
    pull(small, "int4", tmp_path / "whole")
    monkeypatch.setattr(writer, "STRIP_VALUES", 1)
    pull(tiny.write_model(tmp_path / "sharded", shards=3), "int4", tmp_path / "strips")
    pull(tiny.write_model(tmp_path / "tuned", seed=1), "int4", tmp_path / "other")
    whole, strips, other = (read_manifest(tmp_path / name).identity for name in ("whole", "strips", "other"))
    assert whole == strips != other


@pytest.mark.slow
def test_memory_does_not_grow_with_a_tensor(sandbox, tmp_path):
    config = tiny.CONFIG | {"vocab_size": 4 << 20, "tie_word_embeddings": True}  # 1 GiB as float32
    folder, entries, end = tiny.write_model(tmp_path / "huge"), {}, 0
    (folder / "config.json").write_text(json.dumps(config))
    for name, shape in tiny.shapes(config).items():
        entries[name] = Entry("BF16", shape, (end, end := end + 2 * int(np.prod(shape))))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(encode_header(entries, {}, 8)) + end)
    sandbox.serve()
    # Through a small process: a child of this one would inherit its high-water mark.
    script = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    output = subprocess.check_output(command("python", "-c", script, *command("colibrid", "pull", folder)))
    assert int(output.split()[-1]) < 300 * 1024
    sandbox.colibrid("rm", "huge")


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9])
def test_weights_that_cannot_be_quantised_are_named_and_nothing_is_left(tmp_path, bad):
    source = tiny.write_model(tmp_path / "source", edit=lambda weights: weights["lm_head.weight"].put(5, bad))
    with pytest.raises(ColibriError, match=r"lm_head\.weight in .* holds NaN, infinite or huge"):
        pull(source, "int8", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_too_little_disk_is_found_first(tmp_path, monkeypatch, small):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ColibriError, match=r"needs \d+\.\d KiB .* 1\.0 KiB free"):
        pull(small, "int4", tmp_path / "out")


def test_a_converted_folder_is_checked_whole_and_by_version(tmp_path, small):
    pull(small, "int4", folder := tmp_path / "out")
    shard, metadata = folder / "experts-001.safetensors", folder / "colibrid.json"
    shard.write_bytes(shard.read_bytes().replace(b"experts.1.6.up", b"experts.1.6.xx"))
    with pytest.raises(ColibriError, match="holds expert 6 of layer 1"):
        read_manifest(folder)
    metadata.write_text(metadata.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(ColibriError, match="has format 3, and this colibrid reads 2"):
        read_manifest(folder)


def test_pull_never_overwrites_and_rm_deletes_only_what_it_wrote(sandbox, tmp_path, small):
    target = tmp_path / "other drive"
    assert "experts at int4" in sandbox.colibrid("pull", small, "--to", target).stderr
    assert "Already have" in sandbox.colibrid("pull", small).stderr
    assert "already names" in sandbox.colibrid("pull", small, "--quant=int8", "--name=small", code=1).stderr
    assert "in the way" in sandbox.colibrid("pull", small, "--name=x", "--to", small, code=1).stderr
    assert "already converted" in sandbox.colibrid("pull", target, code=1).stderr
    (target / "notes.txt").write_text("mine")
    sandbox.colibrid("add", shutil.copytree(target, tmp_path / "copy"))
    sandbox.colibrid("add", target, "--name=alias")
    for name in ("copy", "small"):
        sandbox.colibrid("rm", name)
    assert read_manifest(tmp_path / "copy").identity == read_manifest(target).identity
    sandbox.colibrid("rm", "alias")
    assert [path.name for path in target.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_a_hub_model_is_pulled_on_demand_once_the_user_agrees(sandbox, tmp_path, hub):
    assert "download of 1.4 MiB. Add --yes" in sandbox.client("run", "acme/Parrot", "Hi", code=1).stderr
    assert not [file for file in hub if file.endswith(".safetensors")]
    assert sandbox.client("run", "acme/Parrot", "Hi", "--yes").stdout == "Hey\n"
    hub.clear()
    assert sandbox.client("run", "acme/Parrot", "Hi").stdout == "Hey\n"
    assert (sandbox.colibrid("pull", "acme/Parrot").stdout, hub) == ("parrot\n", [])
    assert [path.name for path in (sandbox.home / "models").iterdir()] == ["parrot"]
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


def test_what_the_hub_cannot_give_is_refused_before_any_weights(sandbox, hub):
    assert "Supported families: bert, deepseek_v3" in sandbox.colibrid("pull", "acme/mamba", code=1).stderr
    assert "neither a folder here nor a repository" in sandbox.colibrid("pull", "acme/absent", code=1).stderr
    assert hub == ["config.json"]


@pytest.mark.slow
def test_a_failed_pull_leaves_nothing_for_another_repository_to_inherit(sandbox, tmp_path, hub):
    tiny.write_model(tmp_path / "hub/acme/bad", edit=lambda weights: weights["lm_head.weight"].put(0, np.nan))
    tiny.write_parrot(tmp_path / "hub/acme/good", [*b"Ok", tiny.END])
    assert "holds NaN" in sandbox.colibrid("pull", "acme/bad", "--name=m", code=1).stderr
    assert not list((sandbox.home / "models").iterdir())
    sandbox.colibrid("pull", "acme/good", "--name=m")
    assert sandbox.client("run", "m", "Hi").stdout == "Ok\n"
    sandbox.colibrid("pull", "acme/good", "--quant=int8")
    assert "Name one of: good-int8, m" in sandbox.colibrid("rm", "acme/good", code=1).stderr


def test_a_checkpoint_is_never_confused_with_its_conversion(sandbox, tmp_path):
    source = tiny.write_model(tmp_path / "m")
    sandbox.colibrid("pull", source)
    sandbox.answer(source, "Hi", "--max-tokens=1")
    assert [model["quant"] for model in sandbox.status()["models"] if model["misses"]] == ["f32"]
    tiny.write_model(source, seed=1)
    assert "has changed since it was converted" in sandbox.colibrid("pull", source, code=1).stderr
