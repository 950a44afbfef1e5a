"""How layers are shared out."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.cluster.split import Machine, Splitter
from colibrid.cluster.state import Assignment, Rates
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import GIB, MIB
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.formats.stages import StageBlocks, select, stage_starts
from tests.support import tiny

LAYERS = 8


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return read_manifest(
        tiny.write_model(tmp_path_factory.mktemp("m"), num_hidden_layers=LAYERS, shards=3, **tiny.WIDE)
    )


def machine(key, ram=GIB, vram=0, memory=20e9, drive=5e8, disk=GIB, held=()):
    return Machine(key, ram, vram, Rates(int(memory), int(200e9), int(drive)), disk, frozenset(held))


def counts(manifest, *machines):
    stages = Splitter(manifest).best(machines)
    return stages and {each.key: len(each.layers) for each in stages}


def test_memory_a_gpu_and_a_drive_each_count(manifest):
    assert counts(manifest, machine("a"), machine("b")) == {"a": 4, "b": 4}
    assert counts(manifest, machine("a", ram=28 * MIB), machine("b")) == {"a": 2, "b": 6}
    assert counts(manifest, machine("a"), machine("b", vram=GIB)) == {"a": 1, "b": 7}
    slow, fast = (machine(key, ram=20 * MIB, drive=drive) for key, drive in (("a", 1e8), ("b", 3e9)))
    assert counts(manifest, slow, fast) == {"a": 1, "b": 7}


def test_a_machine_gets_only_what_it_has_room_for(manifest):
    assert counts(manifest, machine("a", disk=10 * MIB), machine("b")) == {"a": 1, "b": 7}
    assert counts(manifest, machine("a", disk=0, held=range(3)), machine("b")) == {"a": 3, "b": 5}
    assert counts(manifest, machine("a", ram=MIB), machine("b")) == {"b": 8}
    assert counts(manifest, machine("a", ram=MIB)) is None
    assert counts(manifest) is None


def test_a_split_stays_while_it_is_good_enough_or_in_use(manifest):
    splitter = Splitter(manifest)
    both = [machine("a"), machine("b")]
    nearly, lopsided = ([Assignment("a", 0, cut), Assignment("b", cut, LAYERS)] for cut in (3, 1))
    assert splitter.choose(both, nearly, is_in_use=False) == nearly != splitter.best(both)
    assert splitter.choose(both, lopsided, is_in_use=False) == splitter.best(both)
    assert splitter.choose(both, lopsided, is_in_use=True) == lopsided
    assert splitter.choose(both[:1], nearly, is_in_use=True) == [Assignment("a", 0, LAYERS)]
    assert splitter.choose(both, [Assignment("a", 0, 99)], is_in_use=True) == splitter.best(both)


MACHINES = st.tuples(st.integers(8, 90), st.sampled_from([0, 16, 200]), st.integers(1, 30), st.integers(0, 70))


@given(st.lists(MACHINES, min_size=1, max_size=3))
def test_no_split_over_the_same_machines_is_better(manifest, sizes):
    splitter = Splitter(manifest)
    machines = [machine(str(n), a * MIB, b * MIB, drive=c * 1e8, disk=d * MIB) for n, (a, b, c, d) in enumerate(sizes)]
    found = []
    for cuts in itertools.combinations_with_replacement(range(LAYERS + 1), len(machines) - 1):
        edges = itertools.pairwise([0, *cuts, LAYERS])
        stages = [Assignment(x.key, *pair) for x, pair in zip(machines, edges, strict=True) if pair[0] < pair[1]]
        if (cost := splitter.cost(machines, stages)) < float("inf"):
            found.append((-len(stages), cost))
    best = splitter.best(machines)
    assert bool(best) == bool(found)
    assert not best or (-len(best), splitter.cost(machines, best)) == pytest.approx(min(found), abs=0, rel=1e-9)


def test_a_loop_is_not_cut(tmp_path):
    looped = read_manifest(tiny.write_model(tmp_path, **tiny.INKLING))
    assert stage_starts(looped) == [0, 1, 2, 6]
    with pytest.raises(ColibriError, match="can't run from layer 0 up to 4"):
        select(looped, range(4))


@given(st.integers(0, LAYERS - 1), st.integers(1, LAYERS))
def test_a_stages_blocks_are_the_whole_models(manifest, start, count):
    whole = Blocks(manifest)
    whole.checksums.record(0, whole.keys())
    stage = StageBlocks(whole, range(start, min(LAYERS, start + count)))
    assert bytes(stage.checksums) == stage.keys().tobytes()
    memory = stage.layouts[stage.dense]
    for name, tensor in stage.manifest.dense.items():
        offset = memory.placed[name].offset
        [run] = [x for x in memory.runs if x.target <= offset <= x.target + x.nbytes - tensor.nbytes]
        assert (run.file, run.offset + offset - run.target) == (tensor.file, tensor.offset)
