"""A real daemon and real clients, which share VRAM by IPC."""

import errno
import json
import logging
import subprocess
import sys

import pytest

import colibri_client
from colibri_client.experts.gpu.worker import Worker
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.ipc import protocol
from tests.client.test_containers import g64
from tests.daemon.test_service import ALICE, GROUP, as_root, guest  # noqa: F401  (a fixture)
from tests.kernels.helpers import random_blocks, same_bits
from tests.support import tiny
from tests.support.containers import write_container
from tests.support.gguf_files import Type, write_gguf
from tests.support.sandbox import ROOT, wait_until
from tests.support.worker import TOKENS, digest, digests_of, start_together

# Sixteen experts of 1.1 MB in int4: one to a slab.
LARGE = {"hidden_size": 256, "intermediate_size": 2560}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "large", **LARGE)


def logits_of(name, tokens=TOKENS, **options):
    """With what the GPU did for them."""
    with colibri_client.load(name, **options) as model:
        return model.logits(tokens), model._runner.engine.experts.vram


def restart(sandbox, ram, vram, *flags, env=None):
    sandbox.colibrid("stop")
    return sandbox.colibrid("serve", "--detach", "--no-preload", f"--ram={ram}", f"--vram={vram}", *flags, env=env)


def fill(sandbox, name, count):
    with colibri_client.load(name):
        wait_until(lambda: sandbox.model_status(name)["experts"]["vram"] == count)


@pytest.fixture
def expected(sandbox, checkpoint):
    sandbox.colibrid("pull", checkpoint, "--name=m")
    return logits_of("m")[0]


@pytest.mark.parametrize(("ram", "vram", "count"), [("64M", "32M", 16), ("64M", "12M", 6), ("15M", "20M", 10)])
def test_logits_are_the_same_wherever_the_experts_lie(sandbox, expected, ram, vram, count):
    restart(sandbox, ram, vram)
    assert same_bits(logits_of("m", prefill_chunk=3)[0], expected)  # while it fills
    fill(sandbox, "m", count)
    for chunk in (1, 48):
        logits, gpu = logits_of("m", prefill_chunk=chunk)
        assert same_bits(logits, expected)
        assert gpu.computed >= count // 2
    status = sandbox.status()
    assert status["ram"]["used_bytes"] <= status["ram"]["budget_bytes"]
    assert 0 < status["vram"]["used_bytes"] <= status["vram"]["budget_bytes"]


def test_vram_stays_warm_between_processes_and_spares_ram_and_disk(sandbox, expected):
    restart(sandbox, "15M", "32M")
    fill(sandbox, "m", 16)
    workers = start_together(sandbox, ("m", 2, 1), ("m", 2, 48))
    assert [digests_of(each) for each in workers] == [[digest(expected)] * 2] * 2
    answer = sandbox.answer("m", "Hello", "--max-tokens=20", "--ignore-eos")
    # The only misses are of the experts that the CPU checks.
    assert answer["expert_misses"] <= 3 * len(sandbox.status()["vram"]["gpus"]) < answer["expert_hits"]
    assert sandbox.model_status("m")["experts"] == {"total": 16, "vram": 16, "ram": 0, "pinned": 0}
    assert "VRAM" in sandbox.colibrid("status").stdout
    findings = json.loads(sandbox.colibrid("doctor", "--json").stdout)
    assert [each["status"] for each in findings["checks"] if each["check"] in ("gpu", "vram")] == ["ok", "ok"]


def write_k_quants(folder, monkeypatch):
    def quantize(values, kind):
        if kind == Type.F32:
            return values
        return random_blocks(ENCODINGS[f"gguf-{kind.name.lower()}-v1"].block, values).reshape(*values.shape[:-1], -1)

    monkeypatch.setattr("gguf.quantize", quantize)
    source = tiny.write_model(folder / "source", hidden_size=256, intermediate_size=256)
    return [write_gguf(source, folder / f"{kind.name}.gguf", kind) for kind in (Type.Q4_K, Type.Q6_K)]


def test_files_served_in_place_share_the_vram_and_other_encodings_stay_in_ram(sandbox, tmp_path, monkeypatch):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    write_container(tmp_path / "c", lambda name: "int2-row-v1" if ".experts.3.up" in name else g64(name), **sizes)
    paths = dict(zip("abc", [*write_k_quants(tmp_path, monkeypatch), tmp_path / "c"], strict=True))
    for name, path in paths.items():
        sandbox.colibrid("add", path, f"--name={name}")
    expected = {name: logits_of(name)[0] for name in paths}
    restart(sandbox, "64M", "8M")
    for name in "abca":
        plan = json.loads(sandbox.colibrid("plan", name, "--json").stdout)
        fill(sandbox, name, plan["experts"]["vram"])
        logits, gpu = logits_of(name, prefill_chunk=5)
        assert same_bits(logits, expected[name])
        assert gpu.computed
        assert (plan["experts"]["vram"] < plan["experts"]["total"]) == (name == "c")
    assert "stay in RAM: there is no GPU kernel for" in sandbox.colibrid("plan", "c").stdout
    sandbox.unload("a")
    assert sandbox.model_status("a")["experts"]["vram"] == 0


def test_vram_follows_the_heat(sandbox, expected):
    restart(sandbox, "64M", "8M")
    with colibri_client.load("m") as model:
        connection = model._runner.engine._connection
        for hot in ([1, 2, 9, 10], [5, 6, 14, 15]):
            for _ in range(300):
                connection.send(protocol.RoutingReport(16, hot, [16] * 4, 0, 0))
            wait_until(lambda hot=hot: sandbox.ask(protocol.Inspect("m")).in_vram == hot)
        assert same_bits(model.logits(TOKENS), expected)


def test_an_expert_that_is_overwritten_while_the_gpu_has_it_is_computed_again(sandbox, expected, monkeypatch):
    restart(sandbox, "64M", "16M")
    fill(sandbox, "m", 8)
    with colibri_client.load("m") as model:
        model.logits(TOKENS)
        launch, connection = Worker._launch, model._runner.engine._connection

        def launch_late(*arguments):
            monkeypatch.setattr(Worker, "_launch", launch)
            others = sorted(set(range(16)) - set(sandbox.ask(protocol.Inspect("m")).in_vram))
            for _ in range(300):
                connection.send(
                    protocol.RoutingReport(16, list(range(16)), [16 * (x in others) for x in range(16)], 0, 0)
                )
            wait_until(lambda: sandbox.ask(protocol.Inspect("m")).in_vram == others)
            launch(*arguments)

        monkeypatch.setattr(Worker, "_launch", launch_late)
        assert same_bits(model.logits(TOKENS), expected)
        assert model._runner.engine.experts.vram.retries


def test_a_long_prompt_streams_the_other_experts_to_the_gpu(sandbox, tmp_path, monkeypatch):
    sandbox.colibrid(
        "pull", tiny.write_model(tmp_path / "deep", num_hidden_layers=6, intermediate_size=4000), "--name=m"
    )
    expected, _ = logits_of("m", tiny.TOKENS[:140])
    monkeypatch.setattr("colibri_client.experts.gpu.vram.STREAM_BUFFER_BYTES", 1 << 20)
    for ram in ("64M", "9M"):
        restart(sandbox, ram, "8M")
        fill(sandbox, "m", 16)
        logits, gpu = logits_of("m", tiny.TOKENS[:140])
        assert same_bits(logits, expected)
        assert gpu.streamed >= 4


def test_several_cards_add_up(sandbox, expected, emulated, monkeypatch):
    env = emulated(cards=2, free_bytes=(1024 + 16) << 20)
    said = restart(sandbox, "15M", "auto", env=env).stderr
    assert "32.0 MiB of VRAM, on Emulated GPU 0 and Emulated GPU 1" in said
    monkeypatch.setenv("EMULATED_GPUS", env["EMULATED_GPUS"])
    fill(sandbox, "m", 16)
    logits, gpu = logits_of("m", prefill_chunk=4)
    assert same_bits(logits, expected)
    assert {card for card, _ in gpu._passed} == {0, 1}


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"is_wrong": True}, "and the CPU disagree"),
        ({"cards": 0}, "CUDA_ERROR_NO_DEVICE"),
        ({"free_bytes": 1000}, "CUDA_ERROR_OUT_OF_MEMORY"),
        *(({"fail": {name: 0}}, name) for name in ("cuIpcOpenMemHandle", "cuModuleLoadData")),
        *(({"fail": {name: 10}}, name) for name in ("cuLaunchKernel", "cuStreamSynchronize", "cuMemcpyHtoDAsync")),
    ],
)
def test_after_a_clients_gpu_error_the_answer_goes_on(sandbox, expected, emulated, rules, cause):
    arguments = ("run", "m", "Hello", "--max-tokens=12", "--ignore-eos", "--seed=1", "--no-prompt-cache")
    answer = sandbox.client(*arguments).stdout
    restart(sandbox, "15M", "32M")
    fill(sandbox, "m", 16)
    result = sandbox.client(*arguments, env=emulated(**rules))
    assert result.stdout == answer
    assert result.stderr.count("going on without the GPU") == 1
    assert cause in result.stderr


def test_after_the_daemons_gpu_error_the_tier_is_dropped(sandbox, expected, emulated, caplog):
    restart(sandbox, "64M", "32M", env=emulated(fail={"cuStreamSynchronize": 5}))
    with colibri_client.load("m", prefill_chunk=1) as model:
        assert same_bits(model.logits(TOKENS), expected)
        wait_until(lambda: sandbox.status()["vram"]["problem"])
        assert same_bits(model.logits(TOKENS), expected)
    assert sandbox.model_status("m")["experts"]["vram"] == 0
    assert "VRAM is dropped: cuStreamSynchronize failed" in sandbox.colibrid("status").stdout
    assert not logits_of("m")[1].computed
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"capability": [5, 2]}, "older than compute capability 6.1"),
        ({"free_bytes": 1100 << 20}, "only 76.0 MiB is free"),
    ],
)
def test_a_card_that_cannot_give_what_is_asked_is_refused(sandbox, emulated, rules, cause):
    assert cause in sandbox.colibrid("serve", "--detach", "--vram=1G", env=emulated(**rules), code=1).stderr


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuIpcGetMemHandle"])
def test_auto_starts_without_a_card_that_fails(sandbox, emulated, call):
    assert (
        f"It has no VRAM, since {call} failed" in restart(sandbox, "64M", "auto", env=emulated(fail={call: 0})).stderr
    )


@pytest.mark.parametrize("fault", [{"errno": errno.EIO}, {"hang": True}])
def test_a_drive_in_trouble_holds_up_only_its_own_model_and_only_for_a_while(sandbox, checkpoint, monkeypatch, fault):
    for name, quant in (("a", "int4"), ("b", "int8")):
        sandbox.colibrid("pull", checkpoint, f"--name={name}", f"--quant={quant}")
    monkeypatch.setenv("COLIBRI_VRAM", "80M")
    # Its dense weights are read first, and its experts would be next.
    sandbox.serve_faulty("128M", {sandbox.home / "models/a": {"nth": 1, "times": 4, "errno": errno.EIO}})
    with colibri_client.load("a"):
        sandbox.set_rules({sandbox.home / "models/a": fault})
        fill(sandbox, "b", 16)
        assert sandbox.model_status("a")["experts"]["vram"] < 16
        sandbox.set_rules({})
        fill(sandbox, "a", 16)


def test_an_idle_client_lets_go_of_the_vram_of_a_daemon_that_has_stopped(sandbox, expected):
    restart(sandbox, "64M", "32M")
    with colibri_client.load("m") as model:
        gpu = model._runner.engine.experts.vram
        assert gpu
        restart(sandbox, "64M", "32M")
        wait_until(lambda: not gpu)
        assert same_bits(model.logits(TOKENS), expected)
        assert model._runner.engine.experts.vram


@as_root
@pytest.mark.parametrize("flags", [(), ("--share-vram",)])
def test_other_users_get_the_vram_only_if_the_admin_allows(sandbox, guest, checkpoint, flags):  # noqa: F811
    sandbox.colibrid("pull", checkpoint, "--name=m", "--quant=int4")
    restart(sandbox, "64M", "32M", f"--group={GROUP}", *flags)
    fill(sandbox, "m", 16)
    cards = guest(ALICE, GROUP)("len((c := connect()).ask(protocol.Attach('m'), protocol.Attached).cards)")
    assert bool(cards) == bool(flags)
    assert [client["uses_vram"] for client in sandbox.status()["clients"]] == [bool(flags)]


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rounds=1", "--repeats=1", "--dims", "256", "256"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert said.stdout.count("GB/s, of") >= 5, said.stderr
