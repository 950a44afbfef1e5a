"""Starting, stopping and dying: the daemon's and its clients'."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import colibri_client
from colibri_client import ColibriError
from colibrid.cli.daemon import serve
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from tests.support import tiny, worker
from tests.support.sandbox import command, is_running, wait_until


def test_status_and_stop_never_start_a_daemon(sandbox):
    assert "no daemon is running" in sandbox.colibrid("status", code=1).stderr
    assert "No daemon is running" in sandbox.colibrid("stop").stderr
    assert not sandbox.home.exists()


def test_stop_returns_once_the_daemon_is_gone_and_a_restart_remembers(sandbox, small):
    pid = sandbox.serve()
    sandbox.colibrid("add", small)
    sandbox.colibrid("stop")
    assert not list(sandbox.home.glob("run/*.sock")) + list(sandbox.home.glob("run/*.zmq"))
    assert sandbox.serve() != pid
    assert sandbox.answer("small", "Hi", "--max-tokens=1", "--ignore-eos")["finish_reason"] == "length"


def test_of_daemons_started_together_exactly_one_is_left(sandbox):
    daemons = [sandbox.spawn(command("colibrid", "serve", "--ram=8M")) for _ in range(4)]
    wait_until(lambda: sum(daemon.poll() is None for daemon in daemons) == 1)
    [winner] = [daemon for daemon in daemons if daemon.returncode is None]
    for loser in set(daemons) - {winner}:
        assert (loser.returncode, b"already running" in loser.stderr.read()) == (1, True)
    wait_until(sandbox.socket.exists)
    assert f"already running (pid {winner.pid})" in sandbox.colibrid("serve", "--detach", code=1).stderr
    winner.terminate()
    assert winner.wait() == 0


def test_ctrl_c_ends_it_cleanly(sandbox):
    daemon = sandbox.spawn(command("colibrid", "serve", "--ram=8M"))
    wait_until(sandbox.socket.exists)
    daemon.send_signal(signal.SIGINT)
    assert (daemon.wait(), sandbox.socket.exists()) == (130, False)


INTERRUPTED_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, details: event == "import" and details[0] == %r and signal.raise_signal(signal.SIGINT))
runpy.run_module(%r, run_name="__main__")
"""


@pytest.mark.parametrize("package", ["colibrid", "colibri_client"])
@pytest.mark.parametrize("module", ["click", "msgspec"])
def test_ctrl_c_while_a_command_starts_prints_nothing(package, module):
    ended = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_IMPORT % (module, package), "list"], capture_output=True, check=False
    )
    assert (ended.returncode, ended.stderr) == (130, b"")


def test_commands_that_race_to_start_the_daemon_all_succeed(sandbox):
    commands = [sandbox.spawn(command("colibrid", "list", "--json")) for _ in range(4)]
    outputs = [each.communicate() for each in commands]
    assert [stdout for stdout, _ in outputs] == [b'{"models":[]}\n'] * 4
    assert sum(b"Started the daemon" in stderr for _, stderr in outputs) == 1


def test_sockets_and_state_are_private(sandbox, small):
    previous = os.umask(0)
    try:
        sandbox.colibrid("pull", small)
    finally:
        os.umask(previous)
    paths = [sandbox.home / "models", *(p for name in ("run", "state") for p in sandbox.home.glob(f"{name}/**/*"))]
    assert sandbox.socket in paths
    for path in [*paths, sandbox.home, sandbox.home / "run", sandbox.home / "state"]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_long_relative_home_and_a_chosen_socket_work(sandbox, tmp_path):
    options = {"env": {"COLIBRI_HOME": "дом " * 30}, "cwd": tmp_path}
    try:
        sandbox.colibrid("serve", "--detach", "--socket", "own.sock", **options)
        assert "RAM" in sandbox.colibrid("status", "--socket", tmp_path / "own.sock").stdout
        assert (tmp_path / ("дом " * 30) / "state/index").is_dir()
    finally:
        sandbox.colibrid("stop", "--socket", tmp_path / "own.sock")


def test_a_socket_that_cannot_be_made_is_explained(sandbox, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "is not a socket" in sandbox.colibrid("serve", "--socket", tmp_path / "notes", code=1).stderr
    assert "can't make a socket" in sandbox.colibrid("serve", "--socket", tmp_path / ("s" * 120), code=1).stderr


def test_a_flag_beats_its_variable_which_beats_the_file(sandbox):
    sandbox.home.mkdir()
    (sandbox.home / "config.toml").write_bytes(b'\xef\xbb\xbf# mine\r\nram = "30MB"\r\n')
    for arguments, variables, expected in [
        ((), {}, 30e6),
        ((), {"COLIBRI_RAM": "20m"}, 20 << 20),
        (("--ram=1G",), {"COLIBRI_RAM": "20m"}, 1 << 30),
    ]:
        sandbox.colibrid("serve", "--detach", *arguments, env=variables)
        assert sandbox.status()["ram"]["budget_bytes"] == expected
        sandbox.colibrid("stop")
    (sandbox.home / "config.toml").write_text('rma = "30MB"')
    assert "config.toml: Object contains unknown field `rma`" in sandbox.colibrid("list", code=1).stderr


def test_an_impossible_budget_is_refused_at_the_start(sandbox):
    assert "The minimum is --ram 5M" in sandbox.colibrid("serve", "--detach", "--ram=8", code=1).stderr
    assert "'lots' is not a size" in sandbox.colibrid("serve", "--ram=lots", code=2).stderr
    assert "COLIBRI_RAM" in sandbox.colibrid("list", env={"COLIBRI_RAM": "lots"}, code=1).stderr


@pytest.mark.slow_variants
@pytest.mark.parametrize("ram", ["5M", "256M"], ids=["while missing", "while hitting"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_lost_daemon_is_a_clear_error_and_starts_again(sandbox, wide, ram, ending):
    pid = sandbox.serve(ram)
    run = sandbox.spawn(command("colibri-client", "run", wide, "Hi", "--ignore-eos", "--draft=0"))
    with colibri_client.load(wide) as idle:
        expected = idle.logits(tiny.TOKENS)
        run.stdin.close()
        run.stdout.read(1)
        run.send_signal(signal.SIGSTOP)  # so that it can't finish first
        os.kill(pid, ending)
        wait_until(lambda: not is_running(pid))
        run.send_signal(signal.SIGCONT)
        assert (run.wait(), run.stderr.read().decode().splitlines()[-1][:41]) == (
            1,
            "Error: lost the connection to the daemon:",
        )
        sandbox.serve(ram)
        assert (idle.logits(tiny.TOKENS) == expected).all()


def test_the_next_daemons_reply_is_not_taken_for_the_lost_ones(sandbox):
    pid = sandbox.serve()
    with Connection(sandbox.socket) as connection:
        connection.ask(protocol.GetStatus(), protocol.Status)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        sandbox.serve()
        request = connection.send(protocol.GetStatus())
        assert connection._requests.poll(30_000)  # ZeroMQ has reconnected by itself
        with pytest.raises(ColibriError, match="lost the connection"):
            connection.receive(request)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT], ids=["killed", "stopped"])
def test_a_client_frozen_with_the_whole_cache_holds_up_nobody(sandbox, wide, fate):
    sandbox.serve("5M")
    [frozen] = worker.start_together(sandbox, (wide, 1, 512, "freeze"))
    assert frozen.stdout.readline() == "frozen\n"
    wait_until(lambda: ") T " in Path(f"/proc/{frozen.pid}/stat").read_text())
    if fate == signal.SIGKILL:
        frozen.kill()
    with colibri_client.load(wide) as model:
        digest = worker.digest(model.logits(worker.TOKENS))
    if fate == signal.SIGCONT:
        frozen.send_signal(fate)
        assert worker.digests_of(frozen) == [digest]
    wait_until(lambda: not sandbox.status()["clients"])
    assert digest == worker.digests_of(*worker.start_together(sandbox, (wide, 1, 7)))[0]


def test_an_idle_daemon_and_an_idle_client_sleep(sandbox, small):
    def switches(pid):
        statuses = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
        return [line for status in statuses for line in status.splitlines() if line.startswith(("State", "voluntary"))]

    def is_asleep(pid):
        before = switches(pid)
        time.sleep(0.3)
        return switches(pid) == before and not any("running" in line for line in before)

    daemon = sandbox.serve()
    # With a seed, since a random model's answer is sometimes empty.
    chat = sandbox.spawn(command("colibri-client", "chat", small, "--max-tokens=20", "--threads=3", "--seed=1"))
    chat.stdin.write(b"Hi\n")
    chat.stdin.flush()
    chat.stdout.read(1)
    assert wait_until(lambda: is_asleep(daemon) and is_asleep(chat.pid))
    assert json.loads(sandbox.colibrid("status", "--json").stdout)["clients"] == [
        {"pid": chat.pid, "model": "small", "prefill": None, "uses_vram": False}
    ]


@pytest.mark.parametrize(("text", "is_on"), [("false", False), ("0", False), ("true", True)])
def test_a_variable_can_turn_a_switch_off(monkeypatch, text, is_on):
    for name, value in {"SHARE_VRAM": text, "PRELOAD": text, "GROUP": "12"}.items():
        monkeypatch.setenv(f"COLIBRI_{name}", value)
    given = serve.make_context("serve", []).params
    assert (given["share_vram"], given["preload"], given["group"]) == (is_on, is_on, 12)
