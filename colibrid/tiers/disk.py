"""Reading a model's files, off the event loop. They are never written to."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibrid.errors import ColibriError
from colibrid.formats.manifest import Manifest, Stamp
from colibrid.formats.safetensors import require_size
from colibrid.protocol import Drive
from colibrid.tiers.runs import Run

READER_THREADS = 8


def read_exactly(path: Path, stamp: Stamp, offset: int, target: memoryview) -> None:
    """Fill `target` from a file that must still be the one that was indexed."""
    try:
        with path.open("rb", buffering=0) as file:
            done = 0
            while done < len(target) and (count := os.preadv(file.fileno(), [target[done:]], offset + done)):
                done += count
            now = Stamp.of(os.fstat(file.fileno()))
    except OSError as error:
        raise ColibriError(f"can't read {path}: {error.strerror}") from error
    require_size(path, stamp.size, now.size)
    if now != stamp or done < len(target):
        raise ColibriError(f"{path} has changed since the model was loaded. Load the model again")


class Disks:
    def __init__(self) -> None:
        self.drives: dict[int, Drive] = {}
        self._threads = ThreadPoolExecutor(READER_THREADS, "colibrid-read")

    def _drive(self, path: Path, device: int) -> Drive:
        if device not in self.drives:
            self.drives[device] = Drive(str(next(each for each in path.resolve().parents if each.is_mount())))
        return self.drives[device]

    async def read(
        self, manifest: Manifest, runs: list[Run], memory: NDArray[np.uint8], prepare: Callable[[], None] | None = None
    ) -> int:
        """Read each run to its target in `memory`, after `prepare` on the same thread. Returns the bytes read."""

        def work() -> None:
            if prepare:
                prepare()
            for run in runs:
                target = memory[run.target : run.target + run.nbytes].data
                read_exactly(Path(manifest.folder, run.file), manifest.stamps[run.file], run.offset, target)

        await asyncio.get_running_loop().run_in_executor(self._threads, work)
        for run in runs:
            self._drive(Path(manifest.folder, run.file), manifest.stamps[run.file].device).bytes_read += run.nbytes
        return sum(run.nbytes for run in runs)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
