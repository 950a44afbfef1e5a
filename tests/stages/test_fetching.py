"""A machine fetches the layers that it is given, and no others."""

import json
import os
import shutil

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants, hf_api

from colibrid.cluster import extents
from colibrid.common.errors import ColibriError
from colibrid.formats.folders import read_manifest
from colibrid.ipc import protocol
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, prompt
from tests.stages.helpers import logits_of, on_cluster
from tests.support import local_cluster, tiny
from tests.support.containers import write_container
from tests.support.gguf_files import write_gguf

FOUR = {"num_hidden_layers": 4, "intermediate_size": 640}


def used_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


def held(box, name="m"):
    return json.loads((box.home / "models" / name / "colibrid-layers.json").read_text())["layers"]


def written(machine):
    return sum(len(call[2]) for call in machine.calls if call[:2] == ("on_files", "write"))


def add_as(sandbox, tmp_path, kind):
    source = tiny.write_model(tmp_path / "source", shards=3, **FOUR)
    if kind in ("converted", "compressed"):
        sandbox.colibrid("pull", source, "--name=m", "--quant=int8", *(["--compress"] if kind == "compressed" else []))
        return sandbox.home / "models/m"
    path = write_gguf(source, tmp_path / "g/m.gguf", Type.Q8_0, tensors_per_file=15) if kind == "gguf" else source
    sandbox.colibrid("add", path, "--name=m")
    return path.parent if kind == "gguf" else path


@pytest.mark.slow_variants
@pytest.mark.parametrize("kind", ["gguf", "checkpoint", "converted", "compressed"])
def test_each_machine_gets_its_own_layers_once(sandbox, others, tmp_path, kind):
    folder = add_as(sandbox, tmp_path, kind)
    boxes, machines = others("64M", "64M")
    assert same_bits(logits_of("m", cluster=True), logits_of("m"))
    assert [held(box) for box in boxes] == [[0, 1], [2, 3]]
    for box in boxes:
        assert 0.4 < used_bytes(box.home / "models/m") / used_bytes(folder) < 0.62
        assert box.model_status("m")["experts"]["ram"] == 16
    before = list(map(written, machines))
    boxes[0].colibrid("stop")
    assert same_bits(logits_of("m", cluster=True), logits_of("m"))
    assert list(map(written, machines)) == before
    boxes[1].colibrid("rm", "m")
    assert not list((boxes[1].home / "models").iterdir())


@pytest.mark.slow
def test_an_added_indexer_goes_with_its_layers(sandbox, others, tmp_path):
    write_container(tmp_path / "m", lambda _: "int8-row-v1", keep=lambda name: "indexer" not in name)
    sandbox.colibrid("add", tmp_path / "m", "--indexer", tiny.write_model(tmp_path / "source", **tiny.GLM))
    boxes, _ = others("64M", "64M")
    assert same_bits(logits_of("m", cluster=True), logits_of("m"))
    boxes[0].colibrid("rm", "m")
    assert not list((boxes[0].home / "models").iterdir())


@pytest.mark.slow
def test_a_partial_copy_is_never_taken_for_the_model(sandbox, others, tmp_path):
    add_as(sandbox, tmp_path, "checkpoint")
    (box, _), _ = others("64M", "64M")
    logits_of("m", cluster=True)
    copy = box.home / "models/m"
    for command in (
        ("colibri-client", "run", "m", "Hi"),
        ("colibrid", "verify", "m", "--accept"),
        ("colibrid", "mirror", "m", tmp_path / "mirror"),
        ("colibrid", "pull", copy, "--name=other"),
    ):
        assert "has only the layers that a cluster gave this machine" in box.run(*command, code=1).stderr
    assert "a partial copy for a cluster, with 2 layers" in box.colibrid("doctor").stdout


def test_a_fetch_that_was_cut_off_goes_on_where_it_was(sandbox, others, tmp_path, monkeypatch):
    add_as(sandbox, tmp_path, "checkpoint")
    (box,), (machine,) = others("64M")
    monkeypatch.setattr(extents, "BATCH_BYTES", 1 << 19)
    machine.calls_left = 12
    with pytest.raises(ColibriError, match="No machine answers"):
        logits_of("m", cluster=True)
    assert held(box) == []
    first = {extent for call in machine.calls[:11] if call[:2] == ("on_files", "write") for extent in call[2]}
    machine.calls, machine.calls_left = [], None
    assert same_bits(logits_of("m", cluster=True), logits_of("m"))
    assert first
    assert not first & {extent for call in machine.calls if call[:2] == ("on_files", "write") for extent in call[2]}


def test_bytes_that_are_damaged_on_the_way_are_not_kept(sandbox, others, tmp_path):
    folder = add_as(sandbox, tmp_path, "converted")
    (box,), _ = others("64M")
    tensor = read_manifest(folder).experts[9].matrices["up"]
    tiny.flip_byte(folder / tensor.file, tensor.offset)
    with pytest.raises(
        ColibriError, match="on n0: the bytes of m that came from the caller's files fail their checksums"
    ):
        logits_of("m", cluster=True)
    assert held(box) == [0]


@pytest.mark.slow
def test_a_copy_that_is_there_is_used_under_any_name_and_other_weights_are_refused(sandbox, others, tmp_path):
    folder = add_as(sandbox, tmp_path, "checkpoint")
    (first, second), machines = others("64M", "64M")
    first.colibrid("add", shutil.copytree(folder, tmp_path / "elsewhere"), "--name=other")
    second.colibrid("add", tiny.write_model(tmp_path / "tuned", seed=1, shards=3, **FOUR), "--name=m")
    with pytest.raises(ColibriError, match="on n1: its m has different weights"):
        logits_of("m", cluster=True)
    second.colibrid("rm", "m")
    assert same_bits(logits_of("m", cluster=True), logits_of("m"))
    assert (written(machines[0]), first.model_status("other")["experts"]["ram"]) == (0, 16)


@pytest.mark.slow
def test_a_machine_with_some_layers_can_call_and_the_hub_has_what_no_machine_has(sandbox, others, hub, tmp_path):
    source = tiny.write_model(tmp_path / "source", **FOUR)
    write_gguf(source, tmp_path / "hub/acme/M-GGUF/Q8_0/M-Q8_0.gguf", Type.Q8_0, tensors_per_file=15)
    sandbox.colibrid("pull", "acme/M-GGUF:Q8_0", "--name=m")
    expected = logits_of("m")
    (first, _), machines = others("64M", "64M")
    logits_of("m", cluster=True)
    del machines[1]
    with local_cluster.at_home(first.home), pytest.MonkeyPatch.context() as patch:
        use_hub(patch)
        assert same_bits(logits_of("m", cluster=True), expected)
    assert held(first) == [0, 1, 2, 3, 4]


def use_hub(patch):
    """The hub's client has read its variables long ago."""
    address = os.environ["HF_ENDPOINT"]
    patch.setattr(hf_api.api, "endpoint", address)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.mark.slow
def test_layers_come_from_the_machine_that_has_them(sandbox, others, tmp_path):
    add_as(sandbox, tmp_path, "converted")
    expected = logits_of("m")
    (first, _, third), machines = others("64M", "64M", "64M")
    new = machines.pop()
    logits_of("m", cluster=True)
    source = machines.pop()
    with local_cluster.at_home(first.home):
        with pytest.raises(ColibriError, match="no machine of the cluster has layer 2 of m"):
            logits_of("m", cluster=True)
        machines += [source, new]
        assert same_bits(logits_of("m", cluster=True), expected)
    assert 3 in held(third)
    assert any(call[:2] == ("on_files", "read") for call in source.calls)


@pytest.mark.slow
def test_a_stage_reads_from_the_mirrors_and_its_heat_is_the_models(sandbox, machines, tmp_path):
    add_as(sandbox, tmp_path, "converted")
    sandbox.colibrid("mirror", "m", tmp_path / "mirror", "--compress")
    expected = logits_of("m")
    sandbox.unload("m")
    for path in (sandbox.home / "models/m").glob("experts-*"):
        tiny.flip_byte(path, path.stat().st_size // 2)
    machines(2)
    with on_cluster("m") as runner:
        assert same_bits(runner.logits(tiny.TOKENS), expected)
    sandbox.unload("m")
    heat = sandbox.ask(protocol.Inspect("m")).heat
    assert [round(sum(heat[8 * layer :][:8]), 2) for layer in range(4)] == [2, 2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "checkpoint", "converted"])
def test_a_partial_copy_may_grow_while_it_is_in_use(sandbox, others, tmp_path, kind):
    add_as(sandbox, tmp_path, kind)
    expected = logits_of("m")
    (first, _), machines = others("64M", "64M")
    with on_cluster("m") as runner:
        answer(runner, prompt(40), max_tokens=1)
    with on_cluster("m") as runner:
        machines.append(local_cluster.Machine("n2", sandbox.home))
        with local_cluster.at_home(first.home):
            logits_of("m", cluster=True)
        assert held(first) == [0, 1, 4]
        assert same_bits(runner.logits(tiny.TOKENS), expected)
        with on_cluster("m") as second:
            assert answer(second, prompt(40)).cached_tokens == 32


@pytest.mark.slow
def test_a_stage_leaves_its_machines_own_default_model_and_pulls_alone(sandbox, others, tmp_path):
    add_as(sandbox, tmp_path, "converted")
    (box,), _ = others("64M")
    box.client("run", tiny.write_model(tmp_path / "own"), "Hi", "--max-tokens=1")
    logits_of("m", cluster=True)
    assert "Chatting with own" in box.client("chat", stdin=b"/model\n").stderr
    refusal = box.colibrid("pull", tmp_path / "source", "--name=m", "--quant=int8", f"--to={box.home}/models/m", code=1)
    assert "has only the layers" in refusal.stderr
