"""The daemon as a service: its units, its talk with systemd, and sharing it between users."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from colibri_client.generation.report import Report
from colibrid.cli.service import SOURCES
from tests.kv.helpers import answer_once, opened, prompt
from tests.support import tiny
from tests.support.sandbox import command, wait_until

GROUP, ALICE, BOB, STRANGER = 61000, 61001, 61002, 61003
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can become other users")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@needs("systemd-analyze")
@pytest.mark.parametrize("scope", ["user", "system"])
def test_systemd_finds_no_fault_in_the_units(tmp_path, scope):
    units = sorted((SOURCES / scope).glob("colibri*.s[eo]*"))
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    arguments = ["systemd-analyze", "verify", f"--{scope}", *units]
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment, check=False)
    assert (len(units), result.returncode, "colibri" in result.stderr) == (3, 0, False), result.stderr


@needs("systemd-analyze")
@pytest.mark.parametrize("name", ["colibrid", "colibri-api"])
def test_the_system_units_are_hardened(name):
    unit = SOURCES / f"system/{name}.service"
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=30", unit], check=True, capture_output=True
    )


def test_a_bare_service_is_ready_feeds_the_watchdog_and_saves_when_stopped(sandbox, tmp_path, small):
    (sandbox.home / "config").mkdir(parents=True)
    (sandbox.home / "config/config.toml").write_text('ram = "64M"\nkv-disk = "1M"\n')
    folders = {"STATE": "state", "RUNTIME": "run", "CONFIGURATION": "config"}
    environment = {f"{kind}_DIRECTORY": str(sandbox.home / name) for kind, name in folders.items()}
    environment |= {name: value for name, value in os.environ.items() if name in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    journal, address = tmp_path / "journal", f"@colibrid-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, journal.open("w") as log:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(30)
        stream = f"{journal.stat().st_dev}:{journal.stat().st_ino}"
        environment |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "60000", "JOURNAL_STREAM": stream}
        daemon = sandbox.spawn(command("colibrid", "serve"), env=environment, stderr=log, cwd="/")
        assert manager.recv(100) == b"READY=1"
        status = sandbox.status()
        assert (status["pid"], status["ram"]["budget_bytes"], status["kv"]["disk_budget_bytes"]) == (
            daemon.pid,
            64 << 20,
            1 << 20,
        )
        assert [manager.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        with opened(small) as runner:
            stream = runner.generate(prompt(500), {"ignore_eos": True}, Report())
            next(stream)
            while select.select([manager], [], [], 0)[0]:  # a full queue would drop the next message
                manager.recv(100)
            daemon.send_signal(signal.SIGTERM)
            while manager.recv(100) != b"STOPPING=1":
                pass
            assert daemon.wait(10) == 0
    assert all(line.startswith("<6>") for line in journal.read_text().splitlines())
    assert answer_once(small, prompt(500)).cached_tokens == 480


@needs("systemd-socket-activate")
def test_the_first_client_activates_it_and_its_socket_is_left_in_place(sandbox, tmp_path_factory, monkeypatch, small):
    path = tmp_path_factory.mktemp("run") / "s"
    monkeypatch.setenv("COLIBRI_SOCKET", str(path))
    passed = [f"--setenv={name}" for name in ("COLIBRI_HOME", "PYTHONPATH") if name in os.environ]
    activator = sandbox.spawn(
        ["systemd-socket-activate", "--seqpacket", "-l", path, *passed, *command("colibrid", "serve")]
    )
    assert b"Listening" in activator.stderr.readline()
    assert "Started the daemon" not in sandbox.client("run", small, "Hi", "--max-tokens=2", "--json").stderr
    assert sandbox.status()["pid"] == activator.pid
    sandbox.colibrid("stop")
    assert (activator.wait(), path.is_socket()) == (0, True)


@pytest.fixture
def guest(sandbox, monkeypatch, small):
    """Starts a user's process, and returns a way to have it evaluate an expression."""

    def start(*ids):
        child = sandbox.spawn_python("tests.support.guest", *ids)

        def evaluate(expression):
            print(expression, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or pytest.fail(child.stderr.read()))

        return evaluate

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        sandbox.home = Path(folder)
        monkeypatch.setenv("COLIBRI_HOME", folder)
        sandbox.serve("8M", f"--group={GROUP}")
        sandbox.colibrid("add", small)
        yield start
        sandbox.colibrid("stop")
        assert "Traceback" not in (sandbox.home / "state/daemon.log").read_text()


@as_root
def test_members_share_the_experts_and_nothing_of_their_state(sandbox, guest):
    alice, bob, ask = guest(ALICE, GROUP), guest(BOB, GROUP), "(report := answer_once('small', prompt(200)))"
    cached, misses, tokens = alice(f"[{ask}.cached_tokens, report.expert_misses, report.token_ids]")
    assert (cached, misses > 0) == (0, True)
    alice("conversations.save(connect().path, protocol.Conversation('diary', 'small', protocol.datetime.now()))")
    [hers] = alice("listing()['prefixes']")
    assert alice("conversation('diary')['model']") == "small"
    nothing = bob("listing()")
    assert (nothing["prefixes"], nothing["conversations"], nothing["usage"]["disk_bytes"]) == ([], [], 0)
    assert bob("conversation('diary')") == bob("conversation('absent')").replace("absent", "diary")
    for call in ("read_kv('{}', 0)", "delete_kv('{}')"):
        answers = {bob(f"colibri_client.connect().{call.format(x)}").replace(x, "") for x in (hers["id"], "00" * 16)}
        assert len(answers) == 1
    # Bob commits zeros under her very tokens, and clears all that he can.
    poison = "(s := r.engine.new_sequence()).reserve(200), s.tokens.extend(prompt(200)), s.commit(), r.close()"
    assert bob(f"[(r := Runner('small', None, None, None, None)).name, {poison}][0]") == "small"
    assert bob(f"[{ask}.cached_tokens, report.token_ids != {tokens}]") == [192, True]
    bob("connect().ask(protocol.DeleteKV(), protocol.Deleted)")
    assert bob(f"[{ask}.cached_tokens, report.expert_misses, report.token_ids]") == [0, 0, tokens]
    assert alice(f"[{ask}.cached_tokens, report.token_ids]") == [192, tokens]
    path = wait_until(lambda: next((sandbox.home / f"state/kv/{ALICE}").glob("*.coli_kv"), None))
    assert "Permission denied" in bob(f"open({str(path)!r})")


@pytest.mark.slow
@as_root
def test_members_cannot_change_the_daemon_or_its_cache_and_strangers_cannot_connect(sandbox, guest):
    alice = guest(ALICE, GROUP)
    changes = ("SetMirrors('small', ['/etc'])", "SetDefaults('small', protocol.ModelDefaults(system='x'))")
    for request in ("Stop()", "Add('/etc')", "Remove('small')", "Unload('small')", *changes):
        assert "only the user who runs the daemon" in alice(f"connect().ask(protocol.{request}, protocol.Done)")
    alice("(c := connect()).ask(protocol.Attach('small'), protocol.Attached) and (arena := c.receive_descriptor())")
    for attempt in (
        "os.pwrite(arena, b'x', 0)",
        "os.open(f'/proc/self/fd/{arena}', os.O_RDWR)",
        "os.ftruncate(arena, 0)",
    ):
        assert alice(attempt).startswith("error")
    assert alice("os.pread(arena, 1, 0).hex()") == "00"
    alice("c.ask(protocol.OpenKV('greedy', 1 << 20, 0), protocol.KVLimit)")
    assert "leaves 2.0 MiB" in alice("c.ask(protocol.GrowKV(0, 3), protocol.Slots)")
    assert alice("len(c.ask(protocol.GrowKV(0, 2), protocol.Slots).slots)") == 2
    assert guest(BOB, GROUP)("len(answer_once('small', prompt(200)).token_ids)") == 4
    assert "which is a user's limit" in alice("[connect() for _ in range(40)]")
    refusal = guest(STRANGER)("connect()")
    assert f"the user {STRANGER} can't enter {sandbox.home / 'run'}" in refusal


@as_root
def test_a_folder_in_the_way_is_named_with_the_user(sandbox, guest):
    model = tiny.write_model(sandbox.home / "private/models/m")
    (sandbox.home / "private").chmod(0o700)
    request = f"colibrid.common.documents.read_text(Path('{model}/config.json'))"
    assert f"the user {ALICE} can't enter {sandbox.home / 'private'}" in guest(ALICE)(request)
