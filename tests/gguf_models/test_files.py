"""Adding, refusing, pulling and mirroring GGUF files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, dequantize
from hypothesis import given
from hypothesis import strategies as st

import colibri_client
from colibri_client import ColibriError
from colibrid.formats.gguf import header
from colibrid.formats.gguf.files import models_among
from colibrid.formats.gguf.model import assemble, documents_of
from colibrid.formats.manifest import UNFINISHED_FOLDER, FileStamp
from tests.gguf_models.test_families import logits
from tests.support import tiny
from tests.support.gguf_files import write_gguf


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return tiny.write_parrot(tmp_path_factory.mktemp("models") / "parrot", [*"Hé!".encode(), tiny.END])


def test_it_is_served_where_it_lies_by_any_path(sandbox, tmp_path, parrot):
    first = write_gguf(parrot, tmp_path / "my models/Parrot-Q8_0.gguf", Type.Q8_0, tensors_per_file=9)
    (first.parent / "mmproj-F16.gguf").touch()
    before = sorted(first.parent.iterdir())
    for path in (first, before[1], first.parent):
        assert sandbox.colibrid("add", path).stdout == "parrot-q8_0\n"
    report = sandbox.answer("parrot-q8_0", "x" * 99)
    assert (report["text"], report["finish_reason"]) == ("Hé!", "stop")
    assert sandbox.answer(first.name, "x" * 99, cwd=first.parent)["cached_tokens"] == 96
    assert sandbox.model_status("parrot-q8_0")["quant"] == "Q8_0"
    for command in ("inspect", "plan", "verify"):
        sandbox.colibrid(command, "parrot-q8_0")
    assert "needs no conversion" in sandbox.colibrid("pull", first, "--name=x", code=1).stderr
    assert "stay in" in sandbox.colibrid("rm", "parrot-q8_0").stderr
    assert sorted(first.parent.iterdir()) == before


def test_a_blob_with_no_suffix_shares_its_cache_with_a_link(sandbox, tmp_path, small):
    blob = write_gguf(small, tmp_path / "m.gguf", Type.Q4_0).rename(tmp_path / "sha256-0123")
    (tmp_path / "linked.gguf").symlink_to(blob)
    assert logits(blob).tobytes() == logits(tmp_path / "linked.gguf").tobytes()
    assert sandbox.model_status("sha256-0123")["same_as"] or sandbox.model_status("linked")["same_as"]
    [stack] = [each for each in GGUFReader(blob).tensors if each.name == "blk.1.ffn_up_exps.weight"]
    with colibri_client.connect() as daemon:
        assert (daemon.read_expert("linked", 1, 5)["up"].to_float32() == dequantize(stack.data[5], Type.Q4_0)).all()


@pytest.mark.slow
def test_a_small_cache_and_mirrors_change_no_bit(sandbox, tmp_path):
    path = write_gguf(tiny.write_model(tmp_path / "c", intermediate_size=4096), tmp_path / "m.gguf", Type.Q5_0)
    expected = logits(path).tobytes()
    sandbox.colibrid("mirror", "m", whole := tmp_path / "whole")
    sandbox.colibrid("mirror", "m", packed := tmp_path / "packed", "--compress", "--budget=4M")
    assert sorted(each.name for each in whole.iterdir()) == ["colibrid-mirror.json", "m.gguf"]
    sandbox.colibrid("stop")
    sandbox.serve("9M")
    assert logits("m", prefill_chunk=7).tobytes() == expected
    assert sandbox.model_status("m")["experts"]["ram"] < 16
    assert sandbox.drive(whole)["bytes_read"] + sandbox.drive(packed)["bytes_read"]
    sandbox.colibrid("verify", "m")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoding": Type.Q8_1}, "encoded as Q8_1, which is not supported"),
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba' is not supported"),
        ({"metadata": {"granitemoe.expert_count": None}}, "no experts"),
        ({"metadata": {"granitemoe.expert_count": 9}}, "the model has 9 experts"),
        ({"metadata": {"granitemoe.block_count": "many"}}, "granitemoe.block_count can't be 'many'"),
        ({"metadata": {"granitemoe.rope.scaling.type": "linear"}}, "rope.scaling.type to 'linear'"),
        ({"metadata": {"tokenizer.ggml.pre": "tekken"}}, "pre-tokenizer 'tekken'"),
        ({"edit": lambda tensors: tensors.pop("blk.1.ffn_up_exps.weight")}, "has no blk.1.ffn_up_exps.weight"),
        ({"edit": lambda tensors: tensors.update({"blk.0.attn_q.bias": np.ones(64)})}, "blk.0.attn_q.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_run_is_refused_by_name(sandbox, tmp_path, small, options, cause):
    assert cause in sandbox.colibrid("add", write_gguf(small, tmp_path / "m.gguf", **options), code=1).stderr
    assert not sandbox.status()["models"]


def test_short_missing_and_stray_files_are_refused(sandbox, tmp_path, small):
    def refusal(path):
        return sandbox.colibrid("add", path, code=1).stderr

    first = write_gguf(small, tmp_path / "m.gguf", tensors_per_file=9)
    last = tmp_path / "m-00003-of-00003.gguf"
    whole = last.read_bytes()
    for damaged, cause in (
        (whole[:-1], f"has {len(whole) - 1} bytes of {len(whole)}"),
        (whole[:99], "within its header"),
        (b"", "not a GGUF"),
        (b"version https://git-lfs", "LFS"),
        (first.read_bytes(), "is part 1 of 3"),
    ):
        last.write_bytes(damaged)
        assert f"{last} " in (said := refusal(first))
        assert cause in said
    last.unlink()
    assert f"{last} is missing" in refusal(first)
    assert "is part 1 of 3" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    assert "holds 2 models" in refusal(tmp_path)


@pytest.fixture(scope="module", params=["glm", "gemma4"])
def sound(request, tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("sound"), **tiny.REFERENCES[request.param])
    return write_gguf(folder, folder / "m.gguf").read_bytes()


@given(
    damage=st.dictionaries(st.integers(0, 1800) | st.integers(0, 12000), st.sampled_from([0, 1, 8, 9, 255]), max_size=3)
)
def test_a_damaged_header_is_an_error_and_no_crash(sound, damage):
    data = bytearray(sound)
    for place, byte in damage.items():
        data[place] = byte
    try:
        headers = [
            header.parse_header(lambda count: bytes(data[:count]), FileStamp(0, 0, len(data), 0), Path("m.gguf"))
        ]
        manifest, config = assemble(headers), json.loads(documents_of(headers)["config.json"])
    except ColibriError:
        assert data != sound
    else:
        assert config["model_type"] == manifest.family
        assert all(each.offset + each.nbytes <= len(data) for each in manifest.dense.values())


@pytest.fixture
def repository(hub, tmp_path, parrot):
    folder = tmp_path / "hub/acme/Parrot-GGUF"
    write_gguf(parrot, folder / "Q8_0/Parrot-Q8_0.gguf", Type.Q8_0, tensors_per_file=12)
    write_gguf(parrot, folder / "Parrot-UD-Q8_0.gguf", Type.Q8_1)
    write_gguf(parrot, folder / "Parrot-Imatrix.Q8_1.gguf", Type.Q8_1)
    return folder


@pytest.mark.slow
def test_pull_takes_one_quantisation_and_rm_deletes_it(sandbox, repository):
    absent = sandbox.colibrid("pull", "acme/Parrot-GGUF:Q2_K", code=1).stderr
    assert "no GGUF for Q2_K. It has: Parrot-Imatrix.Q8_1.gguf, Parrot-UD-Q8_0.gguf, Q8_0/" in absent
    assert "encoded as Q8_1" in sandbox.colibrid("pull", "acme/Parrot-GGUF:Q8_1", code=1).stderr
    assert not list((sandbox.home / "models").iterdir())
    assert "at Q8_0" in sandbox.colibrid("plan", "acme/Parrot-GGUF:Q8_0/Parrot-Q8_0").stdout
    assert sandbox.client("run", "hf.co/acme/Parrot-GGUF:q8_0", "Hi", "--yes").stdout == "Hé!\n"
    shutil.rmtree(repository)
    assert "Already have parrot:q8_0" in sandbox.colibrid("pull", "acme/Parrot-GGUF:Q8_0").stderr
    assert "are deleted" in sandbox.colibrid("rm", "parrot:q8_0").stderr
    assert not list((sandbox.home / "models").iterdir())


def test_pull_resumes_within_a_file_and_checks_it(sandbox, repository, hub, tmp_path):
    pull = ("pull", "acme/Parrot-GGUF:Q8_0", f"--to={tmp_path / 'to'}")
    sandbox.colibrid(*pull)
    last = tmp_path / "to/Parrot-Q8_0-00002-of-00002.gguf"
    whole, partial = last.read_bytes(), last.parent / UNFINISHED_FOLDER / last.name
    last.write_bytes(whole[:-1])
    partial.parent.mkdir()
    partial.write_bytes(bytes(1000))
    assert "not the file that the hub described" in sandbox.colibrid(*pull, code=1).stderr
    partial.write_bytes(whole[:1000])
    hub.starts.clear()
    hub.drops = [None, *[10**6] * 5, 500]  # the listing twice, two sizes, two headers, and the bytes
    sandbox.colibrid(*pull)
    assert (last.read_bytes(), hub.starts, partial.parent.exists()) == (whole, [0, 0, 1000, 1500], False)
    partial.parent.mkdir()  # as a kill just before the end leaves it
    sandbox.colibrid(*pull)
    assert not partial.parent.exists()
    partial.parent.mkdir()
    last.rename(partial)
    sandbox.colibrid("rm", "parrot:q8_0")
    assert not last.parent.exists()


def test_a_model_made_with_an_imatrix_is_not_taken_for_one():
    names = ["A-Q4_K_M-imatrix.gguf", "A-imatrix.gguf", "imatrix_a.gguf", "mmproj-Q8_0.gguf"]
    assert models_among(names) == names[:1]
