"""Damaged bytes are never computed on."""

import json
import os
import shutil
from pathlib import Path

import pytest

from colibri_client import ColibriError
from colibrid.cli import copies
from colibrid.connection import Connection
from colibrid.formats.folders import read_manifest
from tests.support import tiny
from tests.support.sandbox import wait_until
from tests.support.worker import digest_of


def damage(folder, expert=11):
    """Returns the file. `None` is for the dense weights."""
    manifest = read_manifest(folder)
    tensor = manifest.dense["lm_head.weight"] if expert is None else manifest.experts[expert].matrices["gate"]
    tiny.flip_byte(folder / tensor.file, tensor.offset + 5002)
    return folder / tensor.file


@pytest.mark.parametrize("flags", [[], ["--compress"]], ids=["raw", "compressed"])
@pytest.mark.parametrize(("expert", "name"), [(11, "expert 3 of layer 1"), (None, "the dense weights")])
def test_a_flipped_bit_in_a_pulled_model_fails_by_name(sandbox, tmp_path, wide, flags, expert, name):
    sandbox.colibrid("pull", wide, "--quant=int8", "--to", folder := tmp_path / "q", "--name=q", *flags)
    assert sandbox.colibrid("verify", "q").stdout == f"{folder}: ok\n"
    file = damage(folder, expert)
    with pytest.raises(ColibriError, match=f"{file} is damaged or different: the checksum of {name} fails"):
        digest_of("q")
    result = sandbox.colibrid("verify", "q", code=1)
    assert (name in result.stdout, str(file) in result.stderr) == (True, True)
    assert "pull it again" in sandbox.colibrid("verify", "q", "--accept", code=1).stderr
    damage(folder, expert)
    assert digest_of("q")


def test_each_copy_makes_up_for_the_others_damage(sandbox, tmp_path):
    folder, mirror = tiny.write_model(tmp_path / "m", **tiny.WIDE), tmp_path / "mirror"
    expected = digest_of(folder)
    sandbox.colibrid("mirror", "m", mirror)
    sandbox.colibrid("stop")
    for expert in (None, *range(1, 16)):
        damage(folder if not expert or expert % 2 else mirror, expert)
    assert digest_of("m") == expected
    report = json.loads(sandbox.colibrid("verify", "m", "--json", code=1).stdout)
    assert [len(copy["faults"]) for copy in report["copies"]] == [9, 7]
    sandbox.colibrid("stop")
    damage(mirror, 11)
    with pytest.raises(ColibriError, match=f"(?=.*{folder})(?=.*{mirror}).*expert 3 of layer 1"):
        digest_of("m")


def test_verify_gives_files_served_in_place_checksums_that_outlast_a_change(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", shards=2)
    expected = digest_of(folder)
    assert sandbox.colibrid("verify", folder).stdout == f"{folder}: checksums recorded\n"
    sandbox.colibrid("stop")
    for shard in folder.glob("*.safetensors"):
        os.utime(shard)
    assert (digest_of("m"), sandbox.colibrid("verify", "m").stdout) == (expected, f"{folder}: ok\n")
    os.utime(file := damage(folder))
    with pytest.raises(ColibriError, match=f"{file} is damaged or different.*colibrid verify"):
        digest_of(folder)
    assert "verify m --accept" in sandbox.colibrid("verify", "m", code=1).stderr
    sandbox.colibrid("verify", "m", "--accept")
    assert digest_of("m") != expected


def test_accepting_new_weights_leaves_none_of_the_old_in_memory(sandbox, tmp_path):
    old = digest_of(folder := tiny.write_model(tmp_path / "m"))
    sandbox.colibrid("mirror", "m", tmp_path / "mirror")
    tiny.write_model(folder, seed=1)
    assert digest_of("m") == old  # from the mirror, since the new files fail the checksums
    assert "the mirror in" in sandbox.colibrid("verify", "m", "--accept", code=1).stderr
    assert digest_of("m") == digest_of(tiny.write_model(tmp_path / "fresh", seed=1))


@pytest.mark.parametrize("flags", [[], ["--compress"]], ids=["raw", "compressed"])
def test_a_damaged_model_never_replaces_its_good_mirror(sandbox, tmp_path, flags):
    folder, mirror = tiny.write_model(tmp_path / "m"), tmp_path / "mirror"
    sandbox.colibrid("mirror", folder, mirror, *flags)
    damage(folder)
    assert "is left as it was" in sandbox.colibrid("mirror", folder, mirror, *flags, code=1).stderr
    assert sandbox.colibrid("verify", "m", code=1).stdout.endswith(f"{mirror}: ok\n")


def test_checksums_too_many_for_one_request_arrive_in_parts(sandbox, monkeypatch, wide):
    sandbox.serve()
    monkeypatch.setattr(copies, "_CHECKSUM_PART_BYTES", 24)
    with Connection(sandbox.socket) as connection:
        copies.require_checksums(connection, *copies.open_model(connection, str(wide)))
    assert sandbox.colibrid("verify", wide).stdout == f"{wide}: ok\n"


@pytest.mark.parametrize("differs", ["everywhere", "in one expert"])
def test_a_fine_tune_is_not_taken_for_a_mirror(sandbox, tmp_path, wide, differs):
    def tune(weights):
        weights["model.layers.1.block_sparse_moe.input_linear.weight"][3] *= 2
        weights["model.layers.1.block_sparse_moe.output_linear.weight"][3] *= 2

    other = tiny.write_model(
        tmp_path / "tuned", **tiny.WIDE, **({"seed": 1} if differs == "everywhere" else {"edit": tune})
    )
    expected = digest_of(wide)
    assert ("Warning" in sandbox.colibrid("add", wide, "--mirror", other).stderr) == (differs == "everywhere")

    def is_dropped():
        sandbox.unload("wide")
        assert digest_of(wide) == expected
        return not sandbox.drive(other)["healthy"]

    wait_until(is_dropped)
    assert "the mirror in" in sandbox.colibrid("verify", wide, code=1).stderr


def test_a_lost_or_cut_checksum_file_is_named(sandbox, tmp_path, small):
    sandbox.colibrid("pull", small, "--to", tmp_path / "q")
    path = Path(shutil.copytree(tmp_path / "q", tmp_path / "copy"), "checksums.xxh3")
    os.truncate(path, 8)
    assert f"{path} is damaged: it has 8 bytes" in sandbox.colibrid("add", path.parent, code=1).stderr
    path.unlink()
    assert f"{path} is missing" in sandbox.colibrid("add", path.parent, code=1).stderr
