"""A real daemon and real clients, which share VRAM by IPC: what goes there, and who gets it."""

import errno
import json

import pytest

import colibri_client
from colibrid.common.sizes import MIB
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from tests.daemon.test_service import ALICE, GROUP, as_root, guest  # noqa: F401  (a fixture)
from tests.gpu.helpers import LARGE, fill, gpus_of, logits_of, restart
from tests.kernels.helpers import same_bits
from tests.support import tiny
from tests.support.sandbox import wait_until
from tests.support.worker import TOKENS, digest, digests_of, start_together

FEW = TOKENS[:20]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "large", **LARGE)


@pytest.fixture
def expected(sandbox, checkpoint):
    sandbox.colibrid("pull", checkpoint, "--name=m")
    return logits_of("m", FEW)


@pytest.mark.parametrize(("ram", "vram", "count"), [("64M", "48M", 16), ("64M", "20M", 9), ("15M", "20M", 9)])
def test_logits_are_the_same_wherever_the_experts_lie(sandbox, expected, ram, vram, count):
    restart(sandbox, ram, vram)
    assert same_bits(logits_of("m", FEW, prefill_chunk=3), expected)  # while it fills
    fill(sandbox, "m", count)
    for chunk in (1, 20):
        assert same_bits(logits_of("m", FEW, prefill_chunk=chunk), expected)
    status = sandbox.status()
    assert status["ram"]["used_bytes"] <= status["ram"]["budget_bytes"]
    assert 0 < status["vram"]["used_bytes"] <= status["vram"]["budget_bytes"]


def test_vram_stays_warm_between_processes_and_spares_ram_and_disk(sandbox, checkpoint):
    sandbox.colibrid("pull", checkpoint, "--name=m")
    expected = digest(logits_of("m"))
    restart(sandbox, "15M", "63M")
    fill(sandbox, "m", 16)
    workers = start_together(sandbox, ("m", 1, 8), ("m", 1, 48))
    assert [digests_of(each) for each in workers] == [[expected]] * 2
    answer = sandbox.answer("m", "Hello", "--max-tokens=8", "--ignore-eos")
    assert answer["expert_misses"] == answer["bytes_read"] == 0 < answer["expert_hits"]
    assert sandbox.model_status("m")["experts"] == {"total": 16, "vram": 16, "ram": 0, "pinned": 0}
    shown = sandbox.colibrid("status").stdout
    assert "dense 2.0 MiB, state 0 B, experts 1" in shown
    assert "2/2" in shown
    findings = json.loads(sandbox.colibrid("doctor", "--json").stdout)
    assert [each["status"] for each in findings["checks"] if each["check"] in ("gpu", "vram")] == ["ok", "ok"]


def test_vram_goes_to_dense_weights_then_state_then_experts_as_plan_says(sandbox, expected):
    restart(sandbox, "64M", "16M")
    plan = json.loads(sandbox.colibrid("plan", "m", "--json").stdout)
    fill(sandbox, "m", 7)
    with colibri_client.load("m", prefill_chunk=1) as model:
        model.logits(FEW[:2])
        status = sandbox.status()["vram"]
        assert (status["dense_bytes"], status["state_bytes"]) == (2 * MIB, 2 * MIB)
        wait_until(lambda: sandbox.model_status("m")["experts"]["vram"] == plan["experts"]["vram"] == 6)
    assert (plan["gpu_layers"], plan["cpu_layers"]) == (2, 0)
    fill(sandbox, "m", 7)
    sandbox.unload("m")
    assert sandbox.status()["vram"]["used_bytes"] == 0


def test_layers_that_do_not_fit_run_on_the_cpu(sandbox, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 300, "num_hidden_layers": 5}
    sandbox.colibrid("add", tiny.write_model(tmp_path / "m", **tiny.LLAMA | sizes))
    expected = logits_of("m", FEW)
    for vram, on_gpu in (("4M", 1), ("8M", 3), ("12M", 5)):
        restart(sandbox, "64M", vram)
        assert same_bits(logits_of("m", FEW, prefill_chunk=7), expected)
        for report in (sandbox.model_status("m"), json.loads(sandbox.colibrid("plan", "m", "--json").stdout)):
            assert (report["gpu_layers"], report["cpu_layers"]) == (on_gpu, 5 - on_gpu)


def test_a_model_in_use_keeps_its_dense_weights_and_an_idle_one_gives_way(sandbox, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 300, "num_hidden_layers": 4}
    for seed, name in enumerate("ab"):
        sandbox.colibrid("add", tiny.write_model(tmp_path / name, seed, **tiny.LLAMA | sizes))
    expected = {name: logits_of(name, FEW) for name in "ab"}
    restart(sandbox, "64M", "12M")
    with colibri_client.load("a") as first:
        assert same_bits(logits_of("b", FEW), expected["b"])
        assert [sandbox.model_status(name)["gpu_layers"] for name in "ab"] == [4, 1]
        assert same_bits(first.logits(FEW), expected["a"])
    wait_until(lambda: not sandbox.status()["clients"])
    assert same_bits(logits_of("b", FEW), expected["b"])
    assert [sandbox.model_status(name)["gpu_layers"] for name in "ab"] == [0, 4]


def test_vram_follows_the_conversation(sandbox, expected):
    restart(sandbox, "64M", "10M")
    with colibri_client.load("m") as model:
        connection = model._runner.engine._connection
        for hot, reports in (([1, 2, 9, 10], 300), ([5, 6, 14, 15], 6)):
            for _ in range(reports):
                connection.send(protocol.RoutingReport(16, hot, [16] * 4, 0, 0))
            wait_until(lambda hot=hot: sandbox.ask(protocol.Inspect("m")).in_vram == hot)
        assert same_bits(model.logits(FEW), expected)


def test_several_cards_share_the_layers(sandbox, expected, emulated, monkeypatch):
    env = emulated(cards=2, free_bytes=(1024 + 24) << 20)
    said = restart(sandbox, "15M", "auto", env=env).stderr
    assert "48.0 MiB of VRAM, on Emulated GPU 0 and Emulated GPU 1" in said
    monkeypatch.setenv("EMULATED_GPUS", env["EMULATED_GPUS"])
    fill(sandbox, "m", 16)
    for chunk in (4, 20):
        with colibri_client.load("m", prefill_chunk=chunk) as model:
            assert same_bits(model.logits(FEW), expected)
            assert [kv.block_bytes > 0 for kv in gpus_of(model)._devices.values()] == [True, True]


def test_a_killed_clients_vram_comes_back_once_its_process_has_ended(sandbox, expected):
    restart(sandbox, "64M", "32M")
    [worker] = start_together(sandbox, ("m", 1000, 8))
    wait_until(lambda: sandbox.status()["vram"]["state_bytes"])
    worker.kill()
    wait_until(lambda: not sandbox.status()["clients"])
    wait_until(lambda: not sandbox.status()["vram"]["state_bytes"])


def test_a_client_can_give_back_only_its_own_slabs(sandbox, expected):
    restart(sandbox, "64M", "16M")
    with Connection(sandbox.socket) as first, Connection(sandbox.socket) as second:
        for connection in (first, second):
            connection.ask(protocol.Attach("m"), protocol.Attached)
        start = first.ask(protocol.LeaseVram(0, 5), protocol.VramLease).first_slab
        second.ask(protocol.ReleaseVram(0, list(range(100))), protocol.Done)
        for slabs in (3, 1 << 40):
            assert second.ask(protocol.LeaseVram(0, slabs), protocol.VramLease).first_slab is None
        with pytest.raises(colibri_client.ColibriError, match="there is no card 1"):
            second.ask(protocol.LeaseVram(1, 1), protocol.VramLease)
        first.ask(protocol.ReleaseVram(0, [start + 3, start + 4]), protocol.Done)
        assert second.ask(protocol.LeaseVram(0, 3), protocol.VramLease).first_slab == start + 3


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
    monkeypatch.setenv("COLIBRI_VRAM", "100M")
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
        gpu = gpus_of(model)
        assert gpu
        restart(sandbox, "64M", "32M")
        wait_until(lambda: not gpu)
        assert same_bits(model.logits(FEW), expected)
        assert gpus_of(model)


@as_root
@pytest.mark.parametrize("flags", [(), ("--share-vram",)])
def test_other_users_get_the_vram_only_if_the_admin_allows(sandbox, guest, checkpoint, flags):  # noqa: F811
    sandbox.colibrid("pull", checkpoint, "--name=m", "--quant=int4")
    restart(sandbox, "64M", "48M", f"--group={GROUP}", *flags)
    fill(sandbox, "m", 16)
    cards = guest(ALICE, GROUP)("len((c := connect()).ask(protocol.Attach('m'), protocol.Attached).cards)")
    assert bool(cards) == bool(flags)
    assert [client["uses_vram"] for client in sandbox.status()["clients"]] == [bool(flags)]
