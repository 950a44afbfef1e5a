"""Real daemons that start at once, for a test that kills hundreds: `crashing KV_DISK_BYTES`.

For each line of input it forks a daemon, prints its pid once it listens, and prints again when it has ended. A
number above 0 makes that daemon kill itself just before its nth write step.
"""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

from colibrid.common import systemd
from colibrid.common.home import find_home
from colibrid.kv import files
from colibrid.server import lifecycle
from colibrid.storage.index import Index


def die_at(last):
    steps = itertools.count(1)
    lock = threading.Lock()

    def guarded(function):
        def step(*arguments, **options):
            with lock:
                if next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return step

    places = [(os, "fsync"), (Path, "replace"), (Path, "unlink"), (files, "write_durably")]
    for owner, name in [*places, (Index, "put_kv_blocks"), (Index, "delete_kv_blocks")]:
        setattr(owner, name, guarded(getattr(owner, name)))


def serve(last, disk_bytes):
    def notify(message):
        if message == "READY=1":
            die_at(last)
            print(os.getpid(), flush=True)

    systemd.notify = notify
    lifecycle.serve(find_home(), lifecycle.Options(64 << 20, "a test's", disk_bytes, preload=False))


if __name__ == "__main__":
    for line in sys.stdin:
        pid = os.fork()
        if not pid:
            serve(int(line), int(sys.argv[1]))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
