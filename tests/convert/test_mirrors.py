"""Mirrors and compression: what is written, and that reading it changes nothing."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import xxhash
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.convert.mirroring import make_mirror
from colibrid.convert.pull import pull
from colibrid.convert.scanning import find_faults, read_all
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.formats.mirrors import mirror_contents, own_contents
from colibrid.storage.copies import Copy
from tests.support import tiny, worker
from tests.support.sandbox import wait_until
from tests.support.worker import digest_of


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def checked(folder):
    blocks = Blocks(read_manifest(folder))
    read_all(Copy(own_contents(blocks), blocks))
    return blocks


@pytest.fixture(scope="module")
def packed(tmp_path_factory, wide):
    pull(wide, "int8", folder := tmp_path_factory.mktemp("packed") / "packed", compress=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [["add"], ["pull", "--quant=int8"], ["pull", "--quant=int8", "--compress"]], ids=" ".join
)
@pytest.mark.parametrize("flags", [[], ["--compress"], ["--budget=3M"], ["--budget=3M", "--compress"]], ids=" ".join)
def test_every_kind_of_mirror_gives_the_same_logits(sandbox, tmp_path, source, flags):
    folder = tiny.write_model(tmp_path / "m", dtype=ml_dtypes.bfloat16, shards=3, intermediate_size=2560)
    sandbox.serve("7M")
    sandbox.colibrid(*source, folder, "--name", name := "m")
    expected = digest_of(name)
    sandbox.colibrid("mirror", name, mirror := tmp_path / "зеркало 1", *flags)
    sandbox.unload(name)  # a partial mirror holds the very experts that are likeliest to be cached
    assert digest_of(name) == expected
    assert (sandbox.drive(mirror)["healthy"], sandbox.drive(mirror)["bytes_read"] > 0) == (True, True)
    assert "--budget=3M" not in flags or 1 << 20 < size_of(mirror) <= 3 << 20
    assert sandbox.colibrid("verify", name).stdout.endswith(f"{mirror}: ok\n")


def test_a_compressed_pull_is_the_same_model_in_less_space(sandbox, tmp_path, wide, packed):
    sandbox.colibrid("pull", wide, "--quant=int8", "--name=raw", "--to", tmp_path / "raw")
    assert size_of(packed) < size_of(tmp_path / "raw")
    with colibri_client.connect() as daemon:
        sandbox.colibrid("add", packed)
        assert daemon.read_expert("packed", 1, 5) == daemon.read_expert("raw", 1, 5)
    expected = digest_of("raw")
    sandbox.unload("raw")
    assert digest_of("packed") == expected
    assert "mirrors 16 of its 16" in sandbox.colibrid("add", packed, "--mirror", tmp_path / "raw").stderr
    assert "not compressed" in sandbox.colibrid("pull", wide, "--quant=int8", "--name=raw", "--compress", code=1).stderr


def test_the_stored_format_is_as_documented(tmp_path, wide, packed):
    pull(wide, "int8", tmp_path / "raw")
    with safe_open(tmp_path / "raw/experts-001.safetensors", "numpy") as raw:
        expert = b"".join(raw.get_tensor(f"experts.1.0.{name}").tobytes() for name in ("gate", "up", "down"))[:261_120]
    blocks = [expert[: 128 << 10], expert[128 << 10 :]]
    with safe_open(packed / "experts-001.safetensors", "numpy") as pack:
        (first, second), stored = (
            json.loads(pack.metadata()["colibrid.frames"])["experts.1.0"],
            pack.get_tensor("experts.1.0"),
        )
    assert [zstandard.decompress(frame) for frame in (stored[:first], stored[first : first + second])] == blocks
    assert np.fromfile(packed / "checksums.xxh3", "<u8")[16:18].tolist() == list(map(xxhash.xxh3_64_intdigest, blocks))


def test_what_does_not_shrink_is_stored_raw(tmp_path):
    def noise(weights):
        for name, values in weights.items():
            if "layers.1" in name and "_linear" in name:
                values.view(np.uint8)[:] = np.random.RandomState(0).randint(0, 256, values.view(np.uint8).shape)
        weights["model.layers.1.block_sparse_moe.output_linear.weight"][0] = 0

    blocks = checked(tiny.write_model(tmp_path / "m", edit=noise, **tiny.WIDE))
    make_mirror(blocks, [0] * 16, tmp_path / "mirror", None, compress=True)
    copy = Copy(mirror_contents(tmp_path / "mirror", blocks), blocks)
    assert [bool(copy.contents.places[expert].frames) for expert in (0, 8, 15)] == [True, True, False]
    assert {block.stored_bytes < block.nbytes for block in copy.blocks_of(8)} == {True, False}
    assert find_faults(copy) == []


def test_a_partial_mirror_takes_the_hottest_experts(tmp_path, wide):
    blocks, heat = checked(wide), [0.9 if expert in (2, 7, 12) else 0.1 for expert in range(16)]
    make_mirror(blocks, heat, tmp_path / "mirror", 3 << 20, compress=False)
    assert sorted(mirror_contents(tmp_path / "mirror", blocks).places) == [2, 7, 12]


@pytest.mark.slow
def test_frames_are_read_only_while_decoding_is_faster_than_the_raw_drive(sandbox, tmp_path, wide):
    def share_of_frames():
        raw, frames = sandbox.bytes_read_by(lambda: model.logits(worker.TOKENS), wide, mirror)
        return frames / (raw + frames)

    sandbox.colibrid("mirror", wide, mirror := tmp_path / "mirror", "--compress")
    sandbox.serve_faulty("9M", {wide: {"rate": 20e6}})
    with colibri_client.load(wide) as model:
        wait_until(lambda: share_of_frames() > 0.7)
    sandbox.serve_faulty("9M", {wide: {"rate": 20e6}, "zstd": {"slowdown": 1e5}})
    with colibri_client.load(wide) as model:
        wait_until(lambda: share_of_frames() < 0.05)


def test_some_shards_of_a_copy_are_enough(sandbox, tmp_path, wide):
    sandbox.colibrid("pull", wide, "--to", tmp_path / "q")
    half = shutil.copytree(tmp_path / "q", tmp_path / "half", ignore=shutil.ignore_patterns("experts-000*"))
    assert "mirrors 8 of its 16" in sandbox.colibrid("add", tmp_path / "q", "--mirror", half).stderr


def test_mirror_overwrites_only_its_own_work_and_rm_leaves_it(sandbox, tmp_path, wide, small):
    mirror = tmp_path / "mirror"
    sandbox.colibrid("mirror", wide, mirror)
    assert digest_of(mirror) == digest_of(wide)  # a whole one is a model in its own right
    assert "no history yet" in sandbox.colibrid("mirror", small, tmp_path / "cold", "--budget=300K").stderr
    sandbox.colibrid("mirror", wide, mirror, "--budget=2M")
    assert size_of(mirror) <= 2 << 20
    for arguments, cause in [
        ((small, mirror), "a mirror of other weights"),
        ((wide, tmp_path), "is not empty"),
        ((wide, wide / "sub"), "model's own folder"),
        ((wide, mirror, "--budget=1K"), "The minimum is --budget 1M"),
        ((wide, tmp_path / "never", "--forget"), "is not a mirror of wide"),
    ]:
        assert cause in sandbox.colibrid("mirror", *arguments, code=1).stderr
    assert "does not exist" in sandbox.colibrid("add", wide, "--mirror", tmp_path / "typo", code=2).stderr
    sandbox.colibrid("mirror", wide, mirror, "--forget")
    assert [drive["path"] for drive in sandbox.status()["drives"] if "wide" in drive["path"]] == [str(wide)]
    assert f"mirrors' files stay in {tmp_path / 'cold'}" in sandbox.colibrid("rm", "small").stderr
    assert size_of(tmp_path / "cold")


def test_too_little_disk_for_a_mirror_is_found_first(tmp_path, monkeypatch, wide):
    blocks, usage = checked(wide), shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ColibriError, match=r"the mirror needs 15\.\d MiB .* --budget"):
        make_mirror(blocks, [0] * 16, tmp_path / "mirror", None, compress=False)


@given(at=st.integers(0, 2500) | st.integers(4096, 1 << 20), junk=st.sampled_from([b"0", b"9", b"\0", b",", b"99"]))
def test_a_damaged_pack_is_refused_or_reads_true(tmp_path_factory, packed, at, junk):
    good = Blocks(read_manifest(packed))
    folder = shutil.copytree(packed, tmp_path_factory.getbasetemp() / "damaged pack", dirs_exist_ok=True)
    data = (folder / "experts-000.safetensors").read_bytes()
    (folder / "experts-000.safetensors").write_bytes(data[:at] + junk + data[at + len(junk) :])
    try:
        copy = Copy(mirror_contents(folder, good), good)
        read = [bytes(copy.read_alone(block)) for expert in range(8) for block in copy.blocks_of(expert)]
    except ColibriError:
        return
    true = Copy(own_contents(good), good)
    assert read == [bytes(true.read_alone(block)) for expert in range(8) for block in true.blocks_of(expert)]


def test_names_for_the_same_weights_have_the_same_mirrors(sandbox, tmp_path, small):
    sandbox.colibrid("add", small, "--name=a")
    sandbox.colibrid("mirror", "a", tmp_path / "copy")
    sandbox.colibrid("add", small, "--name=b")
    assert [model["mirrors"] for model in sandbox.status()["models"]] == [[str(tmp_path / "copy")]] * 2
    sandbox.colibrid("mirror", "b", tmp_path / "copy", "--forget")
    assert [model["mirrors"] for model in sandbox.status()["models"]] == [[], []]
