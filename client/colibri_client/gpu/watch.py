"""Giving VRAM back even while the client is idle: what it no longer uses, and all of it if the daemon has ended."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from colibri_client.gpu.backend import Gpus
from colibrid.ipc.connection import Connection

WATCH_SECONDS = 0.25


@contextmanager
def watching(gpus: Gpus, connection: Connection, lock: "threading.RLock") -> Iterator[None]:
    """While an idle client maps the VRAM of a daemon that has ended, the next daemon can't allocate it."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(WATCH_SECONDS):
            with lock:
                if is_over.is_set():
                    return
                if connection.has_ended:
                    gpus.close()
                    return
                gpus.free_unused()

    threading.Thread(target=watch, name="colibri-vram", daemon=True).start()
    try:
        yield
    finally:
        with lock:
            is_over.set()
