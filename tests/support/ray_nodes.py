"""Real Ray nodes on loopback, each with a home and a daemon of its own."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.local_cluster import at_home
from tests.support.sandbox import Sandbox, is_running, wait_until


class Elsewhere(Sandbox):
    """A home that is not the test's own."""

    def run(self, *arguments, **options):
        with at_home(self.home):
            return super().run(*arguments, **options)

    def spawn(self, arguments, **options):
        with at_home(self.home):
            return super().spawn(arguments, **options)

    def status(self):
        with at_home(self.home):
            return super().status()


def descendants(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            children += map(int, (task / "children").read_text().split())
    return [pid, *(each for child in children for each in descendants(child))]


def signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class RayNode(Elsewhere):
    def __init__(self, folder, name):
        super().__init__(folder / f"{name}'s home")
        self.name = name

    def start(self):
        """Returns the line that joins it."""
        return self.colibrid("cluster", "start", "--port=0", f"--name={self.name}").stdout

    def join(self, line, env=None, **options):
        variable, _, *arguments = line.split()
        return self.colibrid(
            *arguments, f"--name={self.name}", env=dict([variable.split("=")]) | (env or {}), **options
        )

    @property
    def membership(self):
        return json.loads((self.home / "state/cluster/membership.json").read_text())

    @property
    def ray_pids(self):
        return descendants(self.membership["pid"])

    def kill(self):
        """As a power cut would."""
        pids = [*self.ray_pids, self.status()["pid"]]
        signal_all(pids, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)))

    def forget_splits(self):
        for path in self.home.glob("state/cluster/splits/*"):
            path.unlink()

    def python(self, module, *arguments):
        """Ray's client keeps its first cluster and token, so the tests' own process never connects."""
        process = self.spawn([sys.executable, "-m", module, *map(str, arguments)], text=True)
        out, error = process.communicate()
        assert process.returncode == 0, error
        return out

    def close(self):
        self.colibrid("cluster", "leave")
        super().close()
