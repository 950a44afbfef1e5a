"""Sizes, parsers, and made-up machines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.common.durations import parse_duration
from colibrid.common.errors import ColibriError
from colibrid.common.home import find_home
from colibrid.common.machine import available_memory, default_ram, default_threads, memory_nodes
from colibrid.common.sizes import GIB, MIB, format_flag, parse_size
from colibrid.formats.manifest import Tensor
from colibrid.formats.runs import lay_out, split
from colibrid.formats.safetensors import read_shard

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


def machine(root, files):
    common = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {16 << 20} kB", "proc/self/cgroup": "0::/a/b"}
    for name, text in (common | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8G", 8 << 30), ("8GiB", 8 << 30), ("8GB", 8e9), ("512m", 512 << 20), (" 1.5 g", 3 << 29), ("4096", 4096)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "-1G", "1,5G", "8X", "G", "1e9", "٣G", "9" * 5000])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(ColibriError, match="is not a size"):
        parse_size(text)


@given(nbytes=st.integers(1, 1 << 50))
def test_a_suggested_flag_is_enough(nbytes):
    assert nbytes <= parse_size(format_flag(nbytes)) < nbytes + MIB


@pytest.mark.parametrize(
    ("files", "expected", "source"),
    [
        ({f"{V2}/a/b/memory.max": "max", f"{V2}/a/b/memory.current": 5}, 16 * GIB, "the machine"),
        ({f"{V2}/a/b/memory.max": GIB, f"{V2}/a/b/memory.current": MIB}, GIB - MIB, "a/b/memory.max"),
        (
            {
                f"{V2}/a/memory.max": GIB,
                f"{V2}/a/memory.current": GIB,
                f"{V2}/a/memory.stat": f"inactive_file {900 * MIB}",
            },
            900 * MIB,
            "a/memory.max",
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/a/b",
                f"{V1}/a/memory.limit_in_bytes": GIB,
                f"{V1}/a/memory.usage_in_bytes": 0,
            },
            GIB,
            "limit_in_bytes",
        ),
    ],
)
def test_the_tightest_memory_limit_wins(tmp_path, files, expected, source):
    available, origin = available_memory(machine(tmp_path, files))
    assert (available, origin.endswith(source)) == (expected, True)
    assert expected / 2 <= default_ram(tmp_path)[0] < expected


SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & 6}-{n | 1}" for n in range(8)}
HYBRID = SIBLINGS | {"sys/devices/cpu_core/cpus": "0-7"}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(16), 16),
        ({}, [0, 1], 2),
        (SIBLINGS, range(8), 4),
        (HYBRID, range(16), 4),
        (HYBRID, range(8, 14), 6),
        ({f"{V2}/a/cpu.max": "200000 100000", f"{V2}/a/b/cpu.max": "max 100000"}, range(16), 2),
        (
            {
                "proc/self/cgroup": "1:cpu,cpuacct:/",
                f"{V2}/cpu/cpu.cfs_quota_us": 50000,
                f"{V2}/cpu/cpu.cfs_period_us": 100000,
            },
            range(16),
            1,
        ),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, files, allowed, threads):
    assert default_threads(machine(tmp_path, files), set(allowed)) == threads


@pytest.mark.parametrize(("allowed", "nodes"), [("0-3", [0, 1, 3]), ("1-2", [1])])
def test_weights_spread_over_the_nodes_that_have_memory_and_are_allowed(tmp_path, allowed, nodes):
    files = {"sys/devices/system/node/has_memory": "0-1,3", "proc/self/status": f"Mems_allowed_list:\t{allowed}"}
    assert memory_nodes(machine(tmp_path, files)) == nodes


def test_durations():
    assert [parse_duration(text) for text in ("0", "90", "1.5 s", "10M", "2h")] == [0, 90, 1.5, 600, 7200]
    for text in ("", "-1", "10 minutes", "inf", "1h30m"):
        with pytest.raises(ColibriError, match="is not a length of time"):
            parse_duration(text)


def test_state_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("COLIBRI_HOME")
    for kind in ("DATA_HOME", "STATE_HOME", "RUNTIME_DIR", "CONFIG_HOME"):
        (tmp_path / kind).mkdir()
        monkeypatch.setenv(f"XDG_{kind}", str(tmp_path / kind))
    assert [str(path.relative_to(tmp_path)) for path in find_home()] == [
        "DATA_HOME/colibrid/models",
        "STATE_HOME/colibrid",
        "RUNTIME_DIR/colibrid/colibrid.sock",
        "CONFIG_HOME/colibrid/config.toml",
    ]


@given(extents=st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40_000), st.integers(0, 9000)), max_size=6))
def test_runs_put_every_tensor_where_they_say(extents):
    files = {name: (name.encode() + bytes(range(250))) * 200 for name in "ab"}
    tensors = {str(number): Tensor("f32", (), *extent) for number, extent in enumerate(extents)}
    layout = lay_out(tensors)
    memory = bytearray(layout.end)
    for run in split(layout.runs, 8192):
        assert run.offset % 4096 == run.target % 4096 == 0
        memory[run.target : run.target + run.nbytes] = files[run.file][run.offset :][: run.nbytes]
    assert len(memory) == layout.end
    for name, tensor in tensors.items():
        assert (
            memory[layout.placed[name].offset :][: tensor.nbytes]
            == files[tensor.file][tensor.offset :][: tensor.nbytes]
        )


@given(at=st.integers(0, 600), junk=st.binary(min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_its_file(tmp_path_factory, small, at, junk):
    data, path = (small / "model.safetensors").read_bytes(), tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    try:
        outcome = max(tensor.offset + tensor.nbytes for tensor in read_shard(path).tensors.values()) <= len(data)
    except ColibriError as error:
        outcome = str(path) in str(error)
    assert outcome
