"""Unmapping the VRAM of a daemon that has ended, even while the client is idle."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from colibri_client.experts.gpu.vram import Vram
from colibrid.ipc.connection import Connection

WATCH_SECONDS = 0.25


@contextmanager
def closing_with_daemon(vram: Vram, connection: Connection, lock: "threading.RLock") -> Iterator[None]:
    """Close `vram` when the daemon ends. While an idle client maps it, the next daemon can't allocate it."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(WATCH_SECONDS):
            with lock:
                if not is_over.is_set() and connection.has_ended:
                    is_over.set()
                    vram.close()

    threading.Thread(target=watch, name="colibri-vram", daemon=True).start()
    try:
        yield
    finally:
        with lock:
            is_over.set()
