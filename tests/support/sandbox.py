"""A COLIBRI_HOME of a test's own, with a real daemon and the real commands."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import colibri_client
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from tests.support import forkserver
from tests.support.faulty import write_rules

ROOT = Path(__file__).parents[2]


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def is_running(pid):
    """Until its last thread has ended, a process that was killed still holds its sockets and locks."""
    try:
        is_zombie = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        return not is_zombie or len(list(Path(f"/proc/{pid}/task").iterdir())) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


class Sandbox:
    def __init__(self, home):
        self.home = home
        self.log = home / "state/daemon.log"
        self.rules = home / "rules.json"
        self._children = []

    @property
    def socket(self):
        return self.home / "run/colibrid.sock"

    def run(self, name, *arguments, code=0, stdin=b"", env=None, cwd=None):
        is_forked = forkserver.address and name in forkserver.ENTRY_POINTS
        result = (forkserver if is_forked else subprocess).run(
            command(name, *arguments),
            input=stdin,
            capture_output=True,
            env=os.environ | (env or {}),
            cwd=cwd,
            check=False,
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert "Traceback" not in result.stderr
        assert result.returncode == code, result.stderr
        return result

    def colibrid(self, *arguments, **options):
        return self.run("colibrid", *arguments, **options)

    def client(self, *arguments, **options):
        return self.run("colibri-client", *arguments, **options)

    def answer(self, *arguments, **options):
        return json.loads(self.client("run", *arguments, "--json", **options).stdout)

    def spawn(self, arguments, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._children.append(subprocess.Popen(arguments, **{"cwd": ROOT} | pipes | options))
        return self._children[-1]

    def spawn_python(self, module, *arguments):
        return self.spawn([sys.executable, "-m", module, *map(str, arguments)], text=True)

    def serve(self, ram="256M", *flags):
        self.colibrid("serve", "--detach", "--ram", ram, *flags)
        return self.status()["pid"]

    def serve_faulty(self, ram, rules):
        """In place of any daemon that is running. `set_rules` changes what its drives do."""
        self.colibrid("stop")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.set_rules(rules)
        with self.log.open("ab") as log:
            arguments = ["-m", "tests.support.faulty", self.rules, "serve", f"--ram={ram}", "--no-preload"]
            daemon = self.spawn([sys.executable, *arguments], stderr=log)
        wait_until(lambda: f"as pid {daemon.pid}" in self.log.read_text())
        return daemon

    def set_rules(self, rules):
        write_rules(self.rules, rules)

    def ask(self, request):
        with Connection(self.socket) as connection:
            return connection.receive(connection.send(request))

    def unload(self, name):
        wait_until(lambda: not self.status()["clients"])
        self.ask(protocol.Unload(name))

    def drive(self, folder):
        return next(drive for drive in self.status()["drives"] if drive["path"] == str(folder))

    def status(self):
        with colibri_client.connect() as daemon:
            return daemon.status()

    def bytes_read_by(self, action, *folders):
        before = [self.drive(folder)["bytes_read"] for folder in folders]
        action()
        return [self.drive(folder)["bytes_read"] - was for folder, was in zip(folders, before, strict=True)]

    def model_status(self, name):
        return next(model for model in self.status()["models"] if model["name"] == name)

    def close(self):
        for child in self._children:
            child.kill()
            with child:
                pass
        try:
            pid = self.status()["pid"]
        except colibri_client.ColibriError:
            pass
        else:
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not is_running(pid))
        # This also catches a failure of the audit that the daemon makes whenever a client leaves.
        assert not self.log.exists() or "Traceback" not in self.log.read_text(), self.log.read_text()
