"""A daemon that died comes back with its settings, and `stop` ends any daemon and forgets them."""

import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_client
from colibrid.cli.daemon import serve
from colibrid.common import saved_settings
from colibrid.common.errors import ColibriError
from colibrid.common.home import find_home
from colibrid.common.saved_settings import Flags
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start
from tests.kv.helpers import prompt
from tests.support.sandbox import is_running, wait_until

MIB = 1 << 20


def end(pid, ending=signal.SIGKILL):
    os.kill(pid, ending)
    wait_until(lambda: not is_running(pid))


def budgets(path=None):
    """Of the daemon that is running, or else of the one that a command would start. Also its pid."""
    with connect_or_start(path) as connection:
        status = connection.ask(protocol.GetStatus(), protocol.Status)
    return (status.ram.budget_bytes, status.kv.disk_budget_bytes), status.pid


sizes = st.none() | st.integers(0, 1 << 40) | st.integers(0, 4096).map(lambda count: count * MIB)
switches = st.none() | st.booleans()
seconds = st.none() | st.integers(0, 10**8).map(lambda count: count / 100)
groups = st.sampled_from([None, 0, MIB])


@given(st.builds(Flags, sizes, sizes | st.just("auto"), switches, sizes, groups, seconds, switches))
def test_every_option_of_serve_is_remembered_exactly(flags):
    options = serve.make_context("serve", flags.arguments()).params
    assert Flags(**{name: options[name] for name in options.keys() - {"detach", "on_demand", "socket"}}) == flags


@pytest.mark.installed
def test_an_attached_client_brings_back_the_daemons_settings_and_not_its_own(sandbox, small, monkeypatch):
    variables = {"COLIBRI_KV_DISK": "0", "CUDA_VISIBLE_DEVICES": "3"}
    sandbox.colibrid("serve", "--detach", "--ram=64M", env=variables)
    monkeypatch.setenv("COLIBRI_KV_DISK", "1G")
    with colibri_client.load(small) as model:
        for ending in (signal.SIGKILL, signal.SIGTERM):
            end(sandbox.status()["pid"], ending)
            model.logits(prompt(100))
            found, pid = budgets()
            assert found == (64 * MIB, 0)
    assert b"CUDA_VISIBLE_DEVICES=3\0" in Path(f"/proc/{pid}/environ").read_bytes()
    sandbox.colibrid("stop")
    assert not list(sandbox.home.rglob("*.coli_kv"))
    assert budgets()[0][1] == 1024 * MIB


def test_serve_keeps_what_it_is_not_given_and_stop_forgets_a_dead_daemons(sandbox):
    end(sandbox.serve("64M", "--kv-disk=0"))
    assert "keeps --kv-disk=0 from" in sandbox.colibrid("serve", "--detach", "--ram=32M").stderr
    found, pid = budgets()
    assert found == (32 * MIB, 0)
    sandbox.colibrid("stop", "--socket", sandbox.home / "another.sock")  # it is alive, so they stay
    end(pid)
    stored = sandbox.home / "state/settings.json"
    assert json.loads(stored.read_text())["flags"] == {"ram": 32 * MIB, "kv_disk": 0}
    stored.write_text("{")
    with pytest.raises(ColibriError, match="`colibrid stop` forgets them"):
        budgets()
    assert "settings are forgotten" in sandbox.colibrid("stop").stderr
    assert budgets()[0][1] > 0


def test_a_client_that_knows_only_the_socket_restarts_the_right_daemon(sandbox, tmp_path, monkeypatch):
    path = tmp_path / "own.sock"
    sandbox.colibrid("serve", "--detach", "--ram=64M", "--kv-disk=0", "--socket", path)
    monkeypatch.setenv("COLIBRI_HOME", str(tmp_path / "unrelated"))
    try:
        end(budgets(path)[1])
        assert budgets(path)[0] == (64 * MIB, 0)
    finally:
        sandbox.colibrid("stop", "--socket", path)
    assert not (tmp_path / "unrelated").exists()


def test_a_copy_of_a_home_does_not_lead_to_the_original(sandbox, tmp_path, monkeypatch):
    for folder in ("run", "state"):
        (sandbox.home / folder).mkdir(parents=True)
    saved_settings.remember(find_home(), Flags(kv_disk=0))
    copy = shutil.copytree(sandbox.home, tmp_path / "copy", symlinks=True)
    monkeypatch.setenv("COLIBRI_HOME", str(copy))
    home, environment = saved_settings.for_restart(find_home(), dict(os.environ))
    assert (home.state, environment["COLIBRI_HOME"]) == (copy / "state", str(copy))


OTHER_VERSION = """
import os
from colibrid.ipc import protocol
from colibrid.cli.main import main
protocol.VERSION += 1
os.dup2(0, 3)
os.environ |= {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": "1"}
main(["serve", "--ram=8M"])
"""


def test_stop_ends_a_daemon_of_another_version_and_not_the_maker_of_its_socket(sandbox, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "s"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:  # as systemd makes it
        listener.bind(str(path))
        listener.listen()
        daemon = sandbox.spawn([sys.executable, "-c", OTHER_VERSION], stdin=listener)
        with pytest.raises(ColibriError, match=f"End it with `colibrid stop --socket {path}`"):
            Connection(path)
        assert f"Stopped the daemon (pid {daemon.pid})" in sandbox.colibrid("stop", "--socket", path).stderr
    assert (daemon.wait(), saved_settings.restore(find_home())) == (0, None)


def test_plan_uses_the_settings_that_the_next_daemon_will_have(sandbox, small):
    for folder in ("run", "state"):
        (sandbox.home / folder).mkdir(parents=True)
    saved_settings.remember(find_home(), Flags(ram=64 * MIB, vram=1024 * MIB))
    plan = sandbox.colibrid("plan", small, "--quant=int8").stdout
    assert "64.0 MiB (the last daemon's" in plan
    assert ("all 16 fit in VRAM" in plan, "fit in RAM" in plan) == (True, False)
