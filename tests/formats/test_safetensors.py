"""Reading a safetensors header, which the `safetensors` package checks."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from colibrid.common.errors import ColibriError
from colibrid.formats import safetensors
from colibrid.formats.manifest import FileStamp
from colibrid.formats.safetensors import parse_header, read_shard


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def write(path, entries, data_bytes):
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + data_bytes)
    return path


def test_offsets_lead_to_the_bytes_that_the_package_wrote(tmp_path):
    arrays = {"a": np.arange(3, dtype=np.uint8), "b": np.ones((2, 5), np.float32), "c": np.ones(0, np.float16)}
    save_file(arrays, path := tmp_path / "m.safetensors", {"format": "pt"})
    shard = read_shard(path)
    assert shard.metadata == {"format": "pt"}
    found = {name: (x.shape, path.read_bytes()[x.offset :][: x.nbytes]) for name, x in shard.tensors.items()}
    assert found == {name: (x.shape, x.tobytes()) for name, x in arrays.items()}


def test_the_headers_order_is_kept_and_trailing_bytes_are_ignored(tmp_path):
    entries = {"z": entry(4, 8, "F8_E4M3"), "__metadata__": None, "a": entry(0, 4, "F8_E8M0")}
    tensors = read_shard(write(tmp_path / "m", entries, 4096)).tensors
    assert [(name, tensor.encoding) for name, tensor in tensors.items()] == [("z", "f8_e4m3"), ("a", "f8_e8m0")]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"a": entry(0, 4), "gap": entry(8, 12)}, "is damaged.*gap"),
        ({"a": entry(0, 8), "overlap": entry(4, 12)}, "is damaged.*overlap"),
        ({"a": entry(0, 8), "backwards": entry(8, 4, "I8", [4])}, "is damaged.*backwards"),
        ({"a": entry(0, 8, "F31")}, "not supported.*F31"),
        ({"a": entry(0, 8, "F" * 100_000)}, "not supported"),
        ({"a": entry(0, 8, "I64", [2])}, "is damaged.*shape"),
        ({"a": entry(0, 8, "I64", [1 << 60] * 8)}, "is damaged.*overflow"),
        ({"a": entry(0, 4), "b": entry(4, 8, "F16")}, "^b in .* has 4 bytes, which doesn't fit its shape"),
        ({"a": entry(0, 1 << 60)}, "is cut short"),
    ],
)
def test_a_bad_header_is_refused_with_the_files_name(tmp_path, entries, cause):
    path = write(tmp_path / "m.safetensors", entries, 12)
    with pytest.raises(ColibriError, match=cause) as raised:
        read_shard(path)
    assert str(path) in str(raised.value)
    assert len(str(raised.value)) < 1000


def test_a_header_is_checked_without_its_file():
    def parse(**entries):
        return parse_header(json.dumps(entries).encode(), FileStamp(0, 0, 1 << 61, 0), Path("acme/m.safetensors"))

    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    assert parse(a=entry(0, 1 << 36)).tensors["a"].nbytes == 1 << 36
    with pytest.raises(ColibriError, match=r"acme/m\.safetensors is damaged"):
        parse(a=entry(1, 1 << 36))
    with pytest.raises(ColibriError, match=r"can't check the header of acme/m\.safetensors"):
        parse(a=entry(0, 1 << 60))
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


def test_the_package_never_maps_the_file_which_might_shrink_under_it(tmp_path, monkeypatch):
    path = write(tmp_path / "m.safetensors", {"a": entry(0, 1 << 30)}, 1 << 30)
    safe_open = safetensors.safe_open

    def shrink_and_open(name, framework):
        os.truncate(path, 0)
        assert Path(name).stat().st_blocks * 512 <= 2 << 20  # at most one huge page
        return safe_open(name, framework)

    monkeypatch.setattr(safetensors, "safe_open", shrink_and_open)
    assert read_shard(path).tensors["a"].nbytes == 1 << 30
    assert path.stat().st_size == 0
