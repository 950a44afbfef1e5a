"""A damaged index is kept aside and rebuilt, and never kills the daemon."""

import inspect
import json
import os
import shutil
import signal
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.formats.folders import read_manifest
from colibrid.ipc import protocol
from colibrid.policy.heat import History
from colibrid.server.guarded_index import GuardedIndex
from colibrid.storage.index import Index, Record
from colibrid.storage.index_damage import find_damage
from tests.kv.helpers import answer_once, prompt, saved_files
from tests.support.sandbox import is_running, wait_until

PAGE = os.sysconf("SC_PAGESIZE")


def contents(index):
    return [
        (record, index.manifest(record.name), index.atlas(record.name, 7), index.history(record.name).rates.tobytes())
        for record in index.records()
    ]


@pytest.fixture(scope="module")
def sound(tmp_path_factory, small):
    """A state folder as a daemon leaves it, and what its index holds."""
    state, manifest = tmp_path_factory.mktemp("sound"), read_manifest(small)
    with closing(GuardedIndex(state / "index", state / "models")) as index:
        for name in ("a", "b"):
            record = Record(name, str(small), manifest.identity, "f", "q", 1, 16, "{{ own }}", mirrors=["/mirror"])
            index.put(record, manifest)
            index.put_history([name], History(np.arange(5000.0), 9))
        index.put_atlas(["a"], 7, protocol.Atlas([protocol.Topic("code", 16, bytes(range(256)) * 200)], 1.0))
        return state, contents(index)


@pytest.fixture(scope="module")
def fresh_copy(sound, tmp_path_factory):
    def copy(crashed=False):
        state = shutil.copytree(sound[0], tmp_path_factory.mktemp("copy") / "state")
        if crashed:
            (state / "index/checksum.json").unlink()
        return state / "index"

    return copy


def opened(folder):
    return closing(GuardedIndex(folder, folder.parent / "models"))


def kept_aside(folder):
    return [path.read_bytes() for path in folder.glob("data.mdb.damaged-*")]


def test_every_use_of_the_index_is_guarded():
    assert {name for name, _ in inspect.getmembers(Index, callable) if name[0] != "_"} <= vars(GuardedIndex).keys()


@pytest.mark.parametrize("crashed", [False, True])
def test_a_sound_index_is_left_alone(fresh_copy, sound, crashed):
    folder = fresh_copy(crashed)
    with opened(folder) as index:
        os.utime(folder / "data.mdb", (1, 1))
        assert (contents(index), find_damage(folder), kept_aside(folder)) == (sound[1], None, [])


@given(pages=st.integers(0, 200), rest=st.sampled_from([0, 0, 100]), crashed=st.booleans(), is_open=st.booleans())
def test_it_can_be_cut_anywhere_at_any_time(fresh_copy, sound, pages, rest, crashed, is_open):
    folder = fresh_copy(crashed)
    whole = (folder / "data.mdb").read_bytes()
    size = pages * PAGE % len(whole) + rest
    index = GuardedIndex(folder, folder.parent / "models") if is_open else None
    os.truncate(folder / "data.mdb", size)
    is_found = bool(find_damage(folder))  # the pages that are cut off may all be free
    with closing(index) if index else opened(folder) as index:
        assert contents(index) == sound[1]
    assert kept_aside(folder) == [whole[:size]] * is_found
    assert find_damage(folder) is None


@given(place=st.integers(2 * PAGE, 1 << 20), bit=st.integers(0, 7))
def test_any_bit_that_flips_at_rest_is_found(fresh_copy, sound, place, bit):
    folder = fresh_copy()
    data = bytearray((folder / "data.mdb").read_bytes())
    data[2 * PAGE + place % (len(data) - 2 * PAGE)] ^= 1 << bit
    (folder / "data.mdb").write_bytes(data)
    assert "is damaged" in find_damage(folder)
    with opened(folder) as index:
        assert (contents(index), kept_aside(folder)) == (sound[1], [data])


@given(page=st.integers(0, 200), filling=st.sampled_from([b"\0", b"\xff", b"\x07"]))
def test_an_overwritten_page_loses_no_model_after_a_crash(fresh_copy, sound, page, filling):
    folder = fresh_copy(crashed=True)
    with (folder / "data.mdb").open("r+b") as file:
        file.seek(page * PAGE % (folder / "data.mdb").stat().st_size)
        file.write(filling * PAGE)
    with opened(folder) as index:
        assert index.records() == [record for record, *_ in sound[1]]


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 0), os.unlink], ids=["emptied", "deleted"])
@pytest.mark.parametrize("file", ["data.mdb", "lock.mdb"])
def test_either_file_may_go_while_it_is_open(fresh_copy, sound, harm, file):
    folder = fresh_copy()
    with opened(folder) as index:
        harm(folder / file)
        index.set_last_used("b")
    with opened(folder) as index:
        assert (contents(index), index.last_used()) == (sound[1], "b")


def test_a_daemon_loses_neither_models_nor_kv_state(sandbox, small):
    def models():
        return [(each["name"], each["path"], each["pulled_from"]) for each in sandbox.status()["models"]]

    data = sandbox.home / "state/index/data.mdb"
    pid = sandbox.serve()
    sandbox.colibrid("pull", small, "--name=pulled")
    first = answer_once(small, prompt(100))
    saved_files(sandbox)
    before = models()

    # The file is mapped, so a cut in the middle of a background write would end the daemon. This one is between uses.
    wait_until(lambda: time.time() - data.stat().st_mtime > 0.5)
    os.truncate(data, 2 * PAGE)
    assert answer_once(small, prompt(100)).token_ids == first.token_ids
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    assert "is damaged" in sandbox.log.read_text()

    os.truncate(data, 2 * PAGE)
    assert "The damaged file is kept as" in sandbox.colibrid("list").stderr
    again = answer_once(small, prompt(100))
    assert (models(), again.cached_tokens, again.token_ids) == (before, 96, first.token_ids)

    sandbox.colibrid("stop")
    os.truncate(data, 0)
    os.truncate(sandbox.home / "state/index.backup", 99)
    listed = sandbox.colibrid("list", "--json")
    assert "`colibrid add` other models" in listed.stderr
    assert [model["name"] for model in json.loads(listed.stdout)["models"]] == ["pulled"]
    assert "are deleted" in sandbox.colibrid("rm", "pulled").stderr
    assert len(kept_aside(data.parent)) == 3
