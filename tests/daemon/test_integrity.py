"""Damaged bytes are never computed on."""

import json
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import colibri_client
from colibri_client import ColibriError
from colibrid.cli import copies
from colibrid.convert.verifying import own_faults
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.formats.manifest import TOOL_TEMPLATE
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.storage.index import Index, Record
from tests.kv.helpers import answer_once, prompt, saved_files
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.sandbox import is_running, wait_until
from tests.support.worker import digest_of


def damage(folder, expert=11):
    """Returns the file. `None` is for the dense weights."""
    manifest = read_manifest(folder)
    tensor = manifest.dense["lm_head.weight"] if expert is None else manifest.experts[expert].matrices["gate"]
    tiny.flip_byte(file := Path(manifest.folder, tensor.file), tensor.offset + 5002)
    return file


@pytest.mark.slow_variants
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


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["checkpoint", "gguf", "pulled"])
def test_decay_after_a_first_read_fails_the_next_and_the_record_outlasts_a_kill_and_the_index(sandbox, tmp_path, kind):
    path = tiny.write_model(tmp_path / "m", intermediate_size=2560)
    pid = sandbox.serve("7M")  # so that every expert is read again and again
    if kind == "gguf":
        path = write_gguf(path, tmp_path / "m.gguf")
    elif kind == "pulled":
        sandbox.colibrid("pull", path, "--quant=int8", "--to", path := tmp_path / "q")
    with colibri_client.load(path) as model:
        expected = model.logits(tiny.TOKENS)
        for expert in range(16):
            damage(path, expert)
        with pytest.raises(ColibriError, match=f"{path}.* is damaged or different"):
            model.logits(tiny.TOKENS)
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    shutil.rmtree(sandbox.home / "state/index")
    with pytest.raises(ColibriError, match="is damaged or different"):
        digest_of(path)
    for expert in range(16):
        damage(path, expert)
    with colibri_client.load(path) as model:
        assert (model.logits(tiny.TOKENS) == expected).all()


@pytest.mark.parametrize("expert", [11, None], ids=["expert", "dense"])
def test_accepting_bytes_that_kept_their_time_drops_all_that_came_from_the_old_ones(sandbox, tmp_path, expert):
    old = digest_of(folder := tiny.write_model(tmp_path / "m"))
    answer_once("m", prompt(100))
    assert saved_files(sandbox)
    sandbox.colibrid("verify", "m", "--accept")  # nothing has changed, so nothing goes
    assert answer_once("m", prompt(100)).cached_tokens == 96
    file = damage(folder, expert)
    assert f"Accepted the changes to {file}" in sandbox.colibrid("verify", "m", "--accept").stderr
    assert (saved_files(sandbox), answer_once("m", prompt(100)).cached_tokens) == ([], 0)
    assert old != digest_of("m") == digest_of(shutil.copytree(folder, tmp_path / "fresh"))


def test_an_edited_document_is_refused_everywhere_with_the_way_on(sandbox, tmp_path, small):
    sandbox.colibrid("pull", small, "--to", folder := tmp_path / "q", "--name=q")
    old, config = digest_of("q"), folder / "config.json"
    config.write_text(config.read_text().replace("5000.0", "9.0"))
    with pytest.raises(ColibriError, match=f"{config} is damaged or different.*`colibrid verify q --accept`"):
        digest_of("q")
    report = json.loads(sandbox.colibrid("verify", "q", "--json", code=1).stdout)
    assert [fault["path"] for fault in report["copies"][0]["faults"]] == [str(config)]
    assert str(config) in sandbox.colibrid("mirror", "q", tmp_path / "mirror", code=1).stderr
    assert "--accept" in sandbox.colibrid("add", folder, "--name=other", code=1).stderr
    sandbox.colibrid("verify", "q", "--accept")
    assert digest_of("q") != old


def test_a_pulled_gguf_has_its_checksums_before_any_read(sandbox, tmp_path, hub, small):
    write_gguf(small, tmp_path / "hub/acme/tiny/tiny-F32.gguf", tensors_per_file=12)
    sandbox.colibrid("pull", "acme/tiny:F32", "--name=g", "--to", folder := tmp_path / "g")
    assert sandbox.colibrid("verify", "g").stdout.endswith(": ok\n")
    copy = shutil.copytree(folder, tmp_path / "copy")
    file = damage(min(copy.glob("*.gguf")))
    with pytest.raises(ColibriError, match=f"{file} is damaged or different"):
        digest_of(copy)
    sandbox.colibrid("rm", "g")
    assert not folder.exists()


def test_checksums_that_the_first_release_kept_in_the_index_still_hold(sandbox, tmp_path):
    manifest = read_manifest(folder := tiny.write_model(tmp_path / "m"))
    own_faults(blocks := Blocks(manifest))
    old = msgspec.structs.replace(manifest, checksums=bytes(blocks.checksums), reader_version=1, headers={})
    (sandbox.home / "state/index").mkdir(parents=True)
    with closing(Index(sandbox.home / "state/index")) as index:
        index.put(Record("m", str(folder), old.identity, old.family, old.quant, 0, len(old.experts)), old)
    file = damage(folder)
    with pytest.raises(ColibriError, match=f"{file} is damaged or different"):
        digest_of("m")
    damage(folder)
    assert sandbox.colibrid("verify", "m").stdout == f"{folder}: ok\n"


def test_a_models_template_for_tools_is_served_unless_the_user_has_their_own(sandbox, tmp_path):
    (file := tiny.write_model(tmp_path / "m") / TOOL_TEMPLATE).parent.mkdir()
    file.write_text("{% generation %}Tools{% endgeneration %}")
    sandbox.colibrid("mirror", tmp_path / "m", tmp_path / "copy")
    assert (tmp_path / "copy" / TOOL_TEMPLATE).exists()
    assert sandbox.ask(protocol.Attach("m")).documents[TOOL_TEMPLATE] == file.read_text()
    sandbox.colibrid("add", tmp_path / "m", "--chat-template", file)
    assert TOOL_TEMPLATE not in sandbox.ask(protocol.Attach("m")).documents
    file.write_text("Tools", encoding="utf-16-le")
    assert "UTF-16" in sandbox.colibrid("add", tmp_path / "m", "--chat-template", file, code=1).stderr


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
    assert sandbox.colibrid("verify", folder).stdout == f"{folder}: checksums recorded\n"
    expected = digest_of(folder)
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
    monkeypatch.setattr("colibrid.formats.registered._CHECKSUM_PART_BYTES", 24)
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


@pytest.mark.slow
def test_doctor_names_a_damaged_index_and_a_damaged_document(sandbox, tmp_path):
    def failures():
        checks = json.loads(sandbox.colibrid("doctor", "--json", code=1).stdout)["checks"]
        return {each["check"]: each["detail"] for each in checks if each["status"] == "failure"}

    sandbox.colibrid("add", folder := tiny.write_model(tmp_path / "m"))
    (folder / "tokenizer_config.json").unlink()
    assert "tokenizer_config.json is missing" in failures()["model"]
    sandbox.colibrid("stop")
    os.truncate(file := sandbox.home / "state/index/data.mdb", 5000)
    assert f"{file} is damaged" in failures()["index"]


def test_a_lost_or_cut_checksum_file_is_named(sandbox, tmp_path, small):
    sandbox.colibrid("pull", small, "--to", tmp_path / "q")
    path = Path(shutil.copytree(tmp_path / "q", tmp_path / "copy"), "checksums.xxh3")
    os.truncate(path, 8)
    assert f"{path} is damaged: it has 8 bytes" in sandbox.colibrid("add", path.parent, code=1).stderr
    path.unlink()
    assert f"{path} is missing" in sandbox.colibrid("add", path.parent, code=1).stderr
