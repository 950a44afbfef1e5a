"""Starting, joining and leaving a cluster: one Ray node for each home, which always asks for the token."""

import importlib.util
import ipaddress
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from colibrid.cluster import state
from colibrid.cluster.state import Membership
from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.common.sizes import MIB

LOOPBACK = "127.0.0.1"  # With any other address, even one of loopback, Ray listens on every interface.
TOKEN_VARIABLE = "COLIBRI_CLUSTER_TOKEN"
START_SECONDS = 90
STOP_SECONDS = 4
CONNECT_SECONDS = 5
OBJECT_STORE_BYTES = 768 * MIB  # for the residuals of a few long prefill chunks. Ray would take 30% of the memory

_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_memory_monitor_refresh_ms": "0",  # The daemon fills the memory on purpose, and Ray would kill its workers.
    "RAY_worker_niceness": "0",
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
}
# Nobody reads these figures, and every call would pay for them.
NO_METRICS = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0", "RAY_event_stats": "0"}


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise ColibriError("a cluster needs Ray. In colibrid's checkout, run `pip install '.[cluster]'`")


def authentication() -> dict[str, str]:
    """Ray's variables for this machine's token. They name its file, so that no process has it in its environment."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(state.token_path())}


def _start_time(pid: int) -> str:
    """Empty if there is no such process, or it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "" if fields[0] == "Z" else f"{boot} {fields[19]}"


def is_running(membership: Membership) -> bool:
    return _start_time(membership.pid) == membership.started


def current() -> Membership | None:
    membership = state.read_membership()
    return membership if membership and is_running(membership) else None


def resolve(host: str) -> str:
    try:
        address = ipaddress.ip_address(socket.gethostbyname(host))
    except (OSError, UnicodeError) as error:
        raise ColibriError(f"{host!r} is no IPv4 address, and no name that has one") from error
    if address.is_unspecified:
        raise ColibriError(f"{host!r} is no machine's address. Give the one that the others reach, such as 192.168.1.5")
    return LOOPBACK if address.is_loopback else str(address)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise ColibriError(f"{address!r} is not HOST:PORT. `colibrid cluster start` prints the line that joins it")
    return resolve(host), int(port)


def reach(host: str, port: int) -> str:
    """Return the address from which this machine reaches the head."""
    try:
        with socket.create_connection((host, port), CONNECT_SECONDS) as connection:
            own: str = connection.getsockname()[0]
            return own
    except OSError as error:
        advice = "Has `colibrid cluster start` run there, with --host if it is another machine?"
        raise ColibriError(f"no cluster answers at {host}:{port}: {error.strerror or error}. {advice}") from error


def _free_port(host: str, port: int) -> int:
    try:
        with socket.create_server((host, port)) as listener:
            chosen: int = listener.getsockname()[1]
            return chosen
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ColibriError(f"can't listen on {host}:{port}: {reason}. Give another --host or --port") from error


def start(host: str, port: int) -> Membership:
    host = resolve(host)
    port = _free_port(host, port)
    options = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    return _launch(f"{host}:{port}", host, secrets.token_hex(32), options)


def join(address: str, token: str) -> Membership:
    head, port = parse_address(address)
    return _launch(f"{head}:{port}", reach(head, port), token, [f"--address={head}:{port}"])


def _launch(address: str, host: str, token: str, options: list[str]) -> Membership:
    leave()  # what is left of a node that has died
    make_private(state.folder())
    state.token_path().touch(mode=0o600)
    state.token_path().write_text(token)
    # A socket's path must be short. Ray opens its own folder to all users, so that lies in a private one.
    scratch = Path(tempfile.mkdtemp(prefix="colibrid-", dir="/tmp"))
    command = [
        *(sys.executable, "-P", "-m", "colibrid.cluster.ray_node", "start", "--block", *options),
        *(f"--node-ip-address={host}", f"--temp-dir={scratch / 'ray'}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
        *("--num-cpus=1", "--num-gpus=0", "--disable-usage-stats", "--include-log-monitor=false"),
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]
    foreign = (TOKEN_VARIABLE, "RAY_AUTH_TOKEN", "RAY_ADDRESS")
    environment = {name: value for name, value in os.environ.items() if name not in foreign}
    if "COLIBRI_HOME" in environment:  # it may be relative
        environment["COLIBRI_HOME"] = str(state.folder().parents[1])
    with (state.folder() / "ray.log").open("wb") as log:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment | _RAY_SETTINGS | NO_METRICS | authentication(),
            start_new_session=True,
        )
    is_head = "--head" in options
    started = _start_time(child.pid)
    membership = Membership(state.FORMAT_VERSION, address, host, is_head, child.pid, started, str(scratch))
    state.write_membership(membership)
    try:
        _wait_until_ready(child, scratch, address)
    except BaseException:
        leave()
        raise
    return membership


def _wait_until_ready(child: subprocess.Popen[bytes], scratch: Path, address: str) -> None:
    log = state.folder() / "ray.log"
    deadline = time.monotonic() + START_SECONDS
    while not (scratch / "ray/ray_current_cluster").exists():  # Ray writes it last
        if child.poll() is not None:
            said = log.read_text(errors="replace")
            if "AuthenticationError" in said:
                raise ColibriError(f"the cluster at {address} refuses this token. Use the whole line that it printed")
            if "Version mismatch" in said:
                raise ColibriError(f"the cluster at {address} has another version of Ray or Python. {log} names both")
            raise ColibriError(f"Ray did not start: {said.strip().rpartition(chr(10))[2]}. See {log}")
        if time.monotonic() > deadline:
            raise ColibriError(f"Ray was not ready in {START_SECONDS} s. A firewall may be in the way. See {log}")
        time.sleep(0.02)


def leave() -> Membership | None:
    """End this home's node, and no other Ray on the machine. The daemon stays, and so do the files."""
    membership = state.read_membership()
    if membership:
        if is_running(membership):
            os.kill(membership.pid, signal.SIGTERM)
            deadline = time.monotonic() + STOP_SECONDS
            while is_running(membership) and time.monotonic() < deadline:
                time.sleep(0.02)
            with suppress(ProcessLookupError):
                os.killpg(membership.pid, signal.SIGKILL)
        shutil.rmtree(membership.scratch, ignore_errors=True)
    state.forget_membership()
    return membership
