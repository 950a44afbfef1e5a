"""Reads that go to the kernel together, on a real file, and a layer's misses on that path."""

import asyncio
import errno
import itertools
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.cache.ram import RamTier
from colibrid.common.sizes import MIB
from colibrid.formats.manifest import FileStamp
from colibrid.formats.mirrors import FolderContents
from colibrid.formats.runs import Run
from colibrid.storage import aio, files
from colibrid.storage.direct import DirectRead, DirectReader
from tests.daemon.test_tiers import attach, settle

PAGE = 4096
NOISE = np.random.default_rng(0).bytes(40 * PAGE + 123)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("direct") / "noise"
    path.write_bytes(NOISE)
    if not files.reads_asynchronously(path):
        pytest.skip("the temporary folder has no asynchronous direct reads")
    return FolderContents(path.parent, {"noise": FileStamp.of(path.stat())}, {})


@pytest.fixture(scope="module")
def reader():
    try:
        return DirectReader()
    except OSError:
        pytest.skip("this sandbox has no Linux AIO")


@pytest.fixture
def submissions(monkeypatch):
    seen = []
    submit = aio.Aio.submit
    monkeypatch.setattr(aio.Aio, "submit", lambda self, requests: seen.append(len(requests)) or submit(self, requests))
    return seen


def read_ranges(reader, folder, ranges):
    """Each range's bytes, or its error. Each has memory of its own, with a page after it that must stay untouched."""
    reads = {}
    for start, stop in ranges:
        run = Run("noise", start - start % PAGE, stop - start + start % PAGE, 0)
        memory = np.frombuffer(files.aligned_memory(-(-run.nbytes // PAGE) * PAGE + PAGE), np.uint8)
        reads[DirectRead(folder, [run], memory.ctypes.data, lambda: None)] = memory
    reader.start(list(reads))
    assert {reader.next_ended() for _ in reads} == set(reads)
    reader.close_files()
    assert not any(memory[-PAGE:].any() for memory in reads.values())
    return [
        read.error or memory[start % PAGE :][: stop - start].tobytes()
        for (read, memory), (start, stop) in zip(reads.items(), ranges, strict=True)
    ]


EDGES = st.integers(0, len(NOISE)) | st.integers(0, 40).map(lambda page: page * PAGE) | st.just(len(NOISE))


@given(edges=st.lists(EDGES, min_size=2, max_size=16, unique=True), data=st.data())
def test_any_ranges_in_any_order_get_their_own_bytes(reader, folder, edges, data):
    ranges = list(itertools.pairwise(sorted(edges)))
    if data.draw(st.booleans()):
        ranges = data.draw(st.lists(st.sampled_from(ranges), min_size=1, max_size=16))
    assert read_ranges(reader, folder, ranges) == [NOISE[start:stop] for start, stop in ranges]


@pytest.mark.parametrize("shift", [0, 100])
def test_neighbours_are_one_request_even_if_they_share_a_page(reader, folder, submissions, shift):
    ranges = [(first * PAGE + shift, (first + 3) * PAGE + shift) for first in (0, 3, 6, 20)]
    assert read_ranges(reader, folder, ranges) == [NOISE[start:stop] for start, stop in ranges]
    assert submissions == [2]


def test_a_read_past_the_end_fails_alone(reader, folder):
    short, whole = read_ranges(reader, folder, [(39 * PAGE, len(NOISE) + 1), (0, 10)])
    assert (isinstance(short, Exception), whole) == (True, NOISE[:10])


def test_a_file_that_was_replaced_is_not_read(reader, folder, tmp_path):
    shutil.copy(folder.folder / "noise", tmp_path)
    [result] = read_ranges(reader, folder._replace(folder=tmp_path), [(0, 10)])
    assert "has changed" in str(result)


async def full_cache(folder):
    """Eight slots, whose pages are all there."""
    tier = RamTier(11 * MIB)
    client = await attach(tier, folder)
    client.fetch(range(8))
    await settle(tier)
    return tier, client


@pytest.mark.parametrize("has_aio", [True, False])
def test_a_layers_misses_are_one_submission_or_else_use_threads(
    reader, folder, wide, submissions, monkeypatch, has_aio
):
    def refuse():
        raise OSError(errno.EPERM, "Operation not permitted")

    async def main():
        tier, client = await full_cache(wide)
        client.fetch([8, 10, 12, 14])
        await settle(tier)
        assert sorted(client.landed()) == [8, 10, 12, 14]
        for expert in client.landed():
            client.check_bytes(expert)
        assert len(submissions) == has_aio

    monkeypatch.setattr("colibrid.storage.readers.default_threads", lambda: 2)
    if not has_aio:
        monkeypatch.setattr(aio, "Aio", refuse)
    asyncio.run(main())


def test_damage_is_caught_on_that_path_too(reader, folder, wide, tmp_path, submissions):
    async def main():
        tier, client = await full_cache(copy)
        client.fetch(range(8, 16))
        await settle(tier)
        model = client.attached.model
        tensor = model.manifest.experts[1].matrices["up"]
        before = (copy / tensor.file).stat()
        with (copy / tensor.file).open("r+b") as file:
            file.seek(tensor.offset + tensor.nbytes // 2)
            file.write(b"rot!")
        os.utime(copy / tensor.file, ns=(before.st_atime_ns, before.st_mtime_ns))
        submissions.clear()
        client.fetch([1, 5])
        await settle(tier)
        assert submissions
        assert "the checksum of expert 1 of layer 0 fails" in client.heard[0].message
        assert model.arena.ram.residency[[1, 5]].tolist() == [False, True]

    copy = shutil.copytree(wide, tmp_path / "copy")
    asyncio.run(main())
