"""MTP heads in files of their own, as llama.cpp's converter writes them with --mtp and --no-mtp."""

import json

import pytest
from gguf import GGMLQuantizationType as Type

from colibrid.common.errors import ColibriError
from colibrid.formats.folders import is_current, read_manifest
from tests.gguf_models.test_families import MODELS, logits
from tests.support import tiny
from tests.support.gguf_files import ARCHITECTURES, write_gguf


def keeping(is_wanted):
    def edit(tensors):
        for name in [name for name in tensors if name.startswith("blk.") and not is_wanted(int(name.split(".")[1]))]:
            del tensors[name]

    return edit


def write_trunk(folder, path, metadata=None, **options):
    config = json.loads((folder / "config.json").read_text())
    depth, architecture = config["num_hidden_layers"], ARCHITECTURES[config["model_type"]]
    keys = {f"{architecture}.block_count": depth, f"{architecture}.nextn_predict_layers": None} | (metadata or {})
    return write_gguf(folder, path, Type.Q8_0, keys, keeping(lambda layer: layer < depth), **options)


def write_head(folder, path, encoding=Type.Q8_0, metadata=None, **options):
    depth = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    return write_gguf(folder, path, encoding, metadata, keeping(lambda layer: layer == depth), **options)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "glm", **MODELS["glm4"])


def answer(sandbox, model):
    report = sandbox.answer(model, "Hi", "--seed=1", "--max-tokens=20", "--ignore-eos", "--draft=2")
    return report["token_ids"], report["drafted_tokens"], report["accepted_tokens"]


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["glm4", "glm"])
def test_a_head_that_comes_later_drafts_as_one_in_the_file_does(sandbox, tmp_path, name):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name])
    sandbox.colibrid("add", write_trunk(folder, tmp_path / "split/GLM-12x1.5B-Q4_K_M.gguf"), "--name=m")
    alone = answer(sandbox, "m")
    write_head(folder, tmp_path / "split/mtp-GLM-Q8_0.gguf", tensors_per_file=12 * (name == "glm"))
    tokens, drafted, _ = paired = answer(sandbox, "m")
    assert paired == answer(sandbox, write_gguf(folder, tmp_path / "whole.gguf", Type.Q8_0))
    assert (tokens, drafted > alone[1] + 10) == (alone[0], True)


def head_of(path):
    manifest = read_manifest(path)
    return None if manifest.mtp_layer is None else manifest.experts[-1].matrices["down"].file


def test_a_head_belongs_by_either_name_and_8_bits_are_preferred(tmp_path, glm):
    model = write_trunk(glm, tmp_path / "A-UD-Q4_K_XL.gguf", {"general.name": "Glm-Tiny"})
    alone = read_manifest(model)
    write_head(glm, tmp_path / "mtp-A-Tuned-Q8_0.gguf", metadata={"general.name": "GLM Tiny Tuned"})
    (tmp_path / "mtp-junk.gguf").write_text("junk")
    unpaired = read_manifest(model)
    assert (unpaired.identity, unpaired.warnings, is_current(unpaired)) == (alone.identity, [], True)
    for name, metadata in (
        ("mtp-B-Q8_0.gguf", {"general.name": "GLM Tiny"}),
        ("mtp-a-Q4_0.gguf", {}),
        ("mtp-A-BF16.gguf", {}),
        ("mtp-A.Q8_0.gguf", {}),
    ):
        before = read_manifest(model)
        write_head(glm, tmp_path / name, metadata=metadata)
        assert (is_current(before), head_of(model)) == (False, name)
        assert read_manifest(model).identity != before.identity
    assert head_of(write_gguf(glm, tmp_path / "A-F32.gguf")) == "A-F32.gguf"
    with pytest.raises(ColibriError, match="holds only an MTP head"):
        read_manifest(tmp_path / "mtp-A.Q8_0.gguf")


@pytest.mark.parametrize(
    ("changes", "metadata", "cause"),
    [
        ({"hidden_size": 96}, {}, "its glm4moe.embedding_length is 96, and the model's is 64"),
        ({"num_hidden_layers": 4}, {}, "it has no blk.3.nextn.eh_proj.weight"),
        ({"num_key_value_heads": 4}, {}, "has the shape (96,), and the model's has (48,)"),
        (MODELS["glm"], {}, "its general.architecture is 'glm-dsa'"),
        ({}, {"tokenizer.ggml.tokens": ["a"] * 259}, "its vocabulary is not the model's"),
    ],
    ids=["width", "depth", "heads", "family", "vocabulary"],
)
def test_a_head_that_does_not_fit_is_left_out(tmp_path, glm, changes, metadata, cause):
    other = tiny.write_model(tmp_path / "other", **MODELS["glm4"] | changes)
    write_head(other, tmp_path / "mtp-m.gguf", metadata=metadata)
    manifest = read_manifest(write_trunk(glm, tmp_path / "m.gguf"))
    [warning] = manifest.warnings
    assert (manifest.mtp_layer, list(manifest.stamps), cause in warning) == (None, ["m.gguf"], True)


@pytest.mark.parametrize("lacking", ["nextn.enorm.weight", "attn_output.weight"])
def test_a_head_that_would_not_load_is_left_out(tmp_path, glm, lacking):
    def edit(tensors):
        del tensors[max(name for name in tensors if name.endswith(lacking))]

    write_gguf(glm, tmp_path / "mtp-m.gguf", edit=edit)
    manifest = read_manifest(write_trunk(glm, tmp_path / "m.gguf"))
    assert (manifest.mtp_layer, "it lacks model.layers." in manifest.warnings[0]) == (None, True)


@pytest.mark.slow
def test_checksums_and_mirrors_outlast_a_heads_coming_and_going(sandbox, tmp_path, glm):
    model = write_trunk(glm, tmp_path / "own/m.gguf")
    expected = logits(model).tobytes()
    sandbox.colibrid("mirror", "m", whole := tmp_path / "whole")
    sandbox.colibrid("mirror", "m", packed := tmp_path / "packed", "--compress")
    head = write_head(glm, tmp_path / "own/mtp-m.gguf")
    data = head.read_bytes()
    head.write_bytes(data[:-100])  # it is still being downloaded
    assert "mtp-m.gguf is not used" in sandbox.colibrid("add", model).stderr
    head.write_bytes(data)
    assert logits("m").tobytes() == expected
    assert [sandbox.drive(each)["problem"] for each in (whole, packed)] == [None, None]
    sandbox.colibrid("verify", "m")
    sandbox.colibrid("mirror", "m", whole)
    assert (whole / head.name).read_bytes() == data
    for file, offset in ((head, read_manifest(model).experts[-1].matrices["up"].offset), (head, 30), (model, 20000)):
        tiny.flip_byte(file, offset)
        assert f"{file}" in sandbox.colibrid("verify", "m", code=1).stdout
        tiny.flip_byte(file, offset)
    head.unlink()
    assert f"{head} is missing" in sandbox.client("run", "m", "Hi", code=1).stderr
    sandbox.colibrid("verify", "m", "--accept")
    assert logits("m").tobytes() == expected


@pytest.mark.slow
def test_pull_brings_the_head_that_fits(sandbox, hub, tmp_path, glm):
    repository = tmp_path / "hub/acme/GLM-GGUF"
    write_trunk(glm, repository / "Q4_K_M/GLM-Q4_K_M.gguf", tensors_per_file=40)
    write_head(glm, repository / "MTP/mtp-GLM-Q4_0.gguf", Type.Q4_0)
    write_head(glm, repository / "mtp-GLM-Q8_0.gguf", metadata={"glm4moe.expert_count": 5})
    sandbox.colibrid("pull", "acme/GLM-GGUF:Q4_K_M", "--name=m")
    folder = sandbox.home / "models/m"
    assert [each.name for each in folder.glob("mtp-*")] == ["mtp-GLM-Q4_0.gguf"]
    planned = json.loads(sandbox.colibrid("plan", "hf.co/acme/GLM-GGUF:GLM-Q4_K_M", "--json").stdout)
    assert planned["download_bytes"] == sum(each.stat().st_size for each in folder.glob("*.gguf"))
    assert json.loads(sandbox.colibrid("inspect", "m", "--json").stdout)["has_checksums"]
    assert answer(sandbox, "m")[1] > 10
    sandbox.colibrid("rm", "m")
    assert not folder.exists()
