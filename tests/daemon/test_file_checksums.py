"""Documents, headers and metadata are checked as the weights are, and so is the record of the checksums."""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.common.errors import ColibriError
from colibrid.convert.pull import pull
from colibrid.convert.verifying import own_faults
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import is_current, read_manifest
from colibrid.formats.manifest import DOCUMENTS
from colibrid.formats.pulled import delete_pulled
from colibrid.storage.checksum_store import ChecksumStore
from tests.promises.record import ARCHIVES
from tests.support import tiny
from tests.support.containers import write_container
from tests.support.gguf_files import write_gguf


def write_with_every_document(folder):
    tiny.write_model(folder, shards=2)
    for name in DOCUMENTS:
        (folder / name).parent.mkdir(exist_ok=True)
        if not (folder / name).exists():
            (folder / name).write_text('{"a": 1}')
    return folder


def load(store, path):
    """As the daemon does. Returns the names of the files that fail."""
    manifest = read_manifest(path)
    store.record_files(manifest, checked := store.check(manifest))
    return [os.path.relpath(fault.path, manifest.folder) for fault in checked.faults]


def edit(path, old, new):
    """The file keeps its inode and its time."""
    before, data = path.stat(), path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def store(tmp_path):
    return ChecksumStore(tmp_path / "checksums")


@pytest.fixture(scope="module")
def pulled(tmp_path_factory):
    root = tmp_path_factory.mktemp("pulled")
    pull(write_with_every_document(root / "source"), "int8", root / "m", compress=True)
    return root / "m"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVES / "stored-by-0.1.0.tar.xz") as archive:
        archive.extraction_filter = lambda member, _: member  # it is our own
        archive.extractall(tmp_path / "released")
    return tmp_path / "released"


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize("kind", ["pulled", "in place"])
def test_a_document_that_changes_or_goes_fails_until_it_is_accepted(store, tmp_path, pulled, kind, name):
    if kind == "pulled":  # its metadata is enough, before any load
        folder = shutil.copytree(pulled, tmp_path / "m")
    else:
        load(store, folder := write_with_every_document(tmp_path / "m"))
    changes = [lambda: edit(folder / name, b'":', b'" :')] + [(folder / name).unlink] * (name != "config.json")
    for change in changes:
        change()
        assert load(store, folder) == load(store, folder) == [name]
        manifest = read_manifest(folder)
        store.accept(manifest, bytes(store.check(manifest).checksums))
        assert load(store, folder) == []


def test_line_ends_and_a_new_document_are_no_damage(store, tmp_path):
    (tiny.write_model(folder := tmp_path / "m") / "chat_template.jinja").write_bytes(b"a\nb")
    load(store, folder)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    (folder / "generation_config.json").write_text("{}")
    assert load(store, folder) == []
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    assert load(store, folder) == ["generation_config.json"]


@given(data=st.data())
def test_no_flipped_bit_outside_the_weights_of_a_pulled_model_passes(pulled, data):
    sound = read_manifest(pulled)
    sizes = {name: (pulled / name).stat().st_size for name in DOCUMENTS}
    sizes |= {name: header.nbytes for name, header in sound.headers.items()}
    name = data.draw(st.sampled_from(sorted(sizes)))
    offset = data.draw(st.integers(0, sizes[name] - 1))
    tiny.flip_byte(pulled / name, offset)
    try:
        with tempfile.TemporaryDirectory() as folder:
            assert load(ChecksumStore(Path(folder)), pulled)
    except ColibriError:
        pass
    finally:
        tiny.flip_byte(pulled / name, offset)


def test_a_header_that_decays_is_found_though_it_still_parses(store, tmp_path, small):
    folder, gguf = tiny.write_model(tmp_path / "m"), write_gguf(small, tmp_path / "m.gguf")
    for path, file, old, new in [
        (folder, folder / "model.safetensors", b"layers.0.input_layernorm", b"layers.0.input_layernorn"),
        (gguf, gguf, b"<|role|>assistant", b"<|role|>assistent"),
    ]:
        assert load(store, path) == []
        manifest = read_manifest(path)
        edit(file, old, new)
        assert (is_current(manifest), load(store, path)) == (False, [file.name])
        store.accept(manifest := read_manifest(path), bytes(Blocks(manifest).checksums))
    assert "assistent" in "".join(store.check(read_manifest(gguf)).documents.values())


@pytest.mark.parametrize("name", ["plain", "packed"])
def test_a_model_pulled_by_the_first_release_is_held_to_its_digest_and_then_to_its_first_load(store, released, name):
    folder = released / name
    for file, old, new in [("config.json", b"0.7", b"0.6"), ("dense.safetensors", b"model.norm", b"model.norn")]:
        edit(folder / file, old, new)
        assert "the digest in colibrid.json fails" in store.check(read_manifest(folder)).faults[0].detail
        edit(folder / file, new, old)
    assert load(store, folder) == []
    edit(folder / "tokenizer_config.json", b"assistant", b"assistent")
    assert load(store, folder) == ["tokenizer_config.json"]


def test_verify_never_records_a_document_that_is_not_json(released):
    os.truncate(file := released / "plain/tokenizer.json", 100)
    assert [fault.path for fault in own_faults(Blocks(read_manifest(released / "plain")))] == [str(file)]


def test_checksums_follow_a_move_and_a_new_shard(store, tmp_path):
    write_container(old := tmp_path / "old", lambda _: "int8-row-v1")
    (old / "out-mtp-00000.safetensors").rename(tmp_path / "head")
    load(store, old)
    manifest = read_manifest(old)
    assert own_faults(Blocks(manifest, store.check(manifest).checksums)) == []
    load(store, new := old.rename(tmp_path / "new"))
    store.forget(old)
    (tmp_path / "head").rename(new / "out-mtp-00000.safetensors")
    gate = manifest.experts[3].matrices["gate"]
    tiny.flip_byte(new / gate.file, gate.offset + 10)
    assert load(store, new) == []
    manifest = read_manifest(new)
    assert {fault.path for fault in own_faults(Blocks(manifest, store.check(manifest).checksums))} == {
        str(new / gate.file)
    }
    store.forget(new)
    assert not list((tmp_path / "checksums").iterdir())


@pytest.mark.parametrize("pattern", ["*.json", "*.blocks"])
def test_a_damaged_record_is_named_and_can_be_replaced(store, tmp_path, small, pattern):
    load(store, small)
    [file] = (tmp_path / "checksums").glob(pattern)
    os.truncate(file, 40)
    store, manifest = ChecksumStore(tmp_path / "checksums"), read_manifest(small)
    assert [fault.path for fault in store.check(manifest).faults] == [str(file)]
    store.accept(manifest, bytes(Blocks(manifest).checksums))
    assert load(store, small) == []


def test_a_record_of_a_newer_format_is_left_alone(store, tmp_path, small):
    load(store, small)
    [file] = (tmp_path / "checksums").glob("*.json")
    file.write_text(newer := json.dumps(json.loads(file.read_text()) | {"format": 2}))
    assert "Upgrade colibrid" in store.check(read_manifest(small)).faults[0].detail
    assert file.read_text() == newer


def test_the_template_for_tools_is_deleted_with_the_model(tmp_path, pulled):
    delete_pulled(folder := shutil.copytree(pulled, tmp_path / "m"), str(pulled.with_name("source")))
    assert not folder.exists()
