"""Starting a daemon in the background."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from colibrid.common import saved_settings
from colibrid.common.errors import ColibriError, NoDaemonError
from colibrid.common.home import SYSTEM_SOCKET, Home, find_home, make_private
from colibrid.common.sizes import MIB, format_size
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection, connect

ALREADY_RUNNING = "a daemon is already running"
ON_DEMAND = "--on-demand"  # tells `serve` that a command needs a daemon, and no user asked for one
START_SECONDS = 60
RESTART_SECONDS = 15
# A daemon that holds the lock is listening well within this time, unless it serves another socket.
RIVAL_SECONDS = 5
MAX_LOG_BYTES = 8 * MIB
# A client may be a service itself, and the daemon that it starts must not report to systemd in its name.
_UNITS_OWN = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
# The lines of a starting daemon's log that whoever started it should see.
_NOTICES = re.compile(r"(?:Warning|Note): .*")


def own_command(*arguments: str) -> list[str]:
    """`colibrid`, from this very installation."""
    return [sys.executable, "-P", "-m", "colibrid", *arguments]


def _spawn(home: Home, options: list[str], environment: dict[str, str]) -> tuple[subprocess.Popen[bytes], int]:
    make_private(home.state)
    if home.log.exists() and home.log.stat().st_size > MAX_LOG_BYTES:
        home.log.replace(home.log.with_suffix(".log.old"))
    with open(home.log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
        log_start = log.tell()
        # In a session of its own, the daemon outlives this terminal and doesn't see its Ctrl-C.
        child = subprocess.Popen(
            own_command("serve", "--socket", str(home.socket), *options),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env={name: value for name, value in environment.items() if name not in _UNITS_OWN},
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()
    return child, log_start


def _logged_since(home: Home, start: int) -> str:
    return home.log.read_bytes()[start:].decode(errors="replace")


def start_daemon(socket: Path | None, options: list[str]) -> tuple[Connection, bool]:
    """A connection once a daemon is ready, and whether it is the one that we started."""
    home = find_home(socket)
    environment = dict(os.environ) | saved_settings.current_environment(home)
    if ON_DEMAND in options:
        home, environment = saved_settings.for_restart(home, environment)
    child, log_start = _spawn(home, options, environment)
    started = last_alive = time.monotonic()
    while time.monotonic() - started < START_SECONDS:
        exited = child.returncode is not None
        with suppress(NoDaemonError):
            connection = Connection(home.socket)
            is_ours = connection.daemon_pid == child.pid
            if is_ours:
                for notice in _NOTICES.findall(_logged_since(home, log_start)):
                    print(notice, file=sys.stderr)
            else:
                child.kill()  # or it might get the lock later, when the winner is stopped
            return connection, is_ours
        if exited:
            said = _logged_since(home, log_start).strip().rpartition("Error: ")[2]
            if ALREADY_RUNNING not in said or time.monotonic() - last_alive > RIVAL_SECONDS:
                raise ColibriError(f"the daemon did not start: {said}")
        else:
            last_alive = time.monotonic()
        time.sleep(0.01)
    child.terminate()
    raise ColibriError(f"the daemon was not ready in {START_SECONDS} s. See {home.log}")


def connect_or_start(socket: Path | None = None) -> Connection:
    with suppress(NoDaemonError):
        return connect(socket)
    if not socket and not os.environ.get("COLIBRI_HOME") and SYSTEM_SOCKET.parent.exists():
        print(
            f"Warning: the shared daemon in {SYSTEM_SOCKET.parent} is stopped or closed to you, so you get your own. "
            "If you have just joined its group, run `colibrid stop` and log in again.",
            file=sys.stderr,
        )
    connection, is_ours = start_daemon(socket, [ON_DEMAND])
    if is_ours:
        budget = format_size(connection.ask(protocol.GetStatus(), protocol.Status).ram.budget_bytes)
        print(
            f"Started the daemon (pid {connection.daemon_pid}), for up to {budget}. `colibrid stop` ends it.",
            file=sys.stderr,
        )
    return connection


def reconnect(path: Path, may_start: bool = True) -> Connection:
    """Connect again to a daemon's socket. We can't start the system's daemon, so it is given time to come back."""
    deadline = time.monotonic() + (RESTART_SECONDS if path == SYSTEM_SOCKET else 0)
    while time.monotonic() < deadline:
        with suppress(NoDaemonError):
            return Connection(path)
        time.sleep(0.1)
    return connect_or_start(path) if may_start and path != SYSTEM_SOCKET else Connection(path)
