"""Downloads over a connection that fails."""

import random

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.common.errors import ColibriError
from colibrid.hub import files as hub_files
from tests.support.hub import serve_hub

DATA = random.Random(0).randbytes(5000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    (root / "acme/data").mkdir(parents=True)
    (root / "acme/data/m.gguf").write_bytes(DATA)
    with serve_hub(root) as (address, downloads), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(address, token=False).model_info)
        patch.setattr(hub_files, "RANGE_BYTES", 2000)
        patch.setattr(hub_files, "RETRY_SECONDS", [0] * len(hub_files.RETRY_SECONDS))
        yield downloads


def connect(server, drops=(), ignores_ranges=False):
    server.drops, server.ignores_ranges = [None], False  # the listing is dropped too
    files = hub_files.HubFiles("acme/data")
    files.size_of("m.gguf")
    server.starts.clear()
    server.drops, server.ignores_ranges = list(drops), ignores_ranges
    return files


@given(
    offset=st.integers(0, 5100),
    count=st.integers(0, 5100),
    drops=st.lists(st.none() | st.integers(0, 3000), max_size=7),
    ignores_ranges=st.booleans(),
)
def test_any_range_arrives_whole_wherever_connections_drop(server, offset, count, drops, ignores_ranges):
    assert connect(server, drops, ignores_ranges).read_range("m.gguf", offset, count) == DATA[offset : offset + count]


def test_ranges_are_bounded_and_no_byte_comes_twice(server, tmp_path):
    connect(server, [2000, 300]).resume("m.gguf", tmp_path / "m.gguf", lambda _: None)
    assert ((tmp_path / "m.gguf").read_bytes(), server.starts) == (DATA, [0, 2000, 2300, 4300])


def test_only_tries_in_a_row_that_bring_nothing_end_it(server, tmp_path):
    files, path = connect(server, [None, 0, None, 10] * 5 + [None] * 8), tmp_path / "m.gguf"
    with pytest.raises(ColibriError, match="ended early, at byte 50"):
        files.resume("m.gguf", path, lambda _: None)
    assert path.read_bytes() == DATA[:50]
    files.resume("m.gguf", path, lambda _: None)
    assert path.read_bytes() == DATA
