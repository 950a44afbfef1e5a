"""Quick measurements of this machine, for `plan`, `doctor` and the benchmarks."""

import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colibri_kernels.cpu.backends import runnable_backends
from colibrid.cache.arena import Arena
from colibrid.common.machine import available_memory, default_threads
from colibrid.common.sizes import MIB
from colibrid.formats.manifest import FileStamp
from colibrid.planning.forecast import Cpu
from colibrid.policy.slabs import HUGE_PAGE_BYTES
from colibrid.storage import files

_SCRATCH_BYTES = 128 * MIB
_READ_BYTES = 4 * MIB
_READERS = 8


class DriveSpeed(NamedTuple):
    bytes_per_second: float
    is_direct: bool


def _rate(threads: int, seconds: float, step: Callable[[int], int]) -> float:
    """`step` is given its thread's number, and returns the bytes that it got through."""

    def repeat(thread: int) -> int:
        nbytes = step(thread)
        while time.perf_counter() < started + seconds:
            nbytes += step(thread)
        return nbytes

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(step, range(threads)))  # the first touch of memory is slow
        started = time.perf_counter()
        return sum(pool.map(repeat, range(threads))) / (time.perf_counter() - started)


def cpu() -> Cpu:
    return Cpu(default_threads(), runnable_backends()[0].has_byte_permutes)


def memory_bytes_per_second(seconds: float = 0.2) -> float:
    threads = default_threads()
    words = np.ones((threads, min(512 * MIB, available_memory()[0] // 4) // 8 // threads), np.uint64)

    def read(thread: int) -> int:
        words[thread].max()
        return int(words[thread].nbytes)

    return _rate(threads, seconds, read)


def has_huge_pages() -> bool:
    arena = Arena(HUGE_PAGE_BYTES, 0)
    try:
        return arena.prepare(0, HUGE_PAGE_BYTES)
    finally:
        arena.close()


def drive_speed(paths: list[Path], seconds: float = 0.3) -> DriveSpeed:
    """Large reads at random places in these files, with the drive's queue full."""
    stamps = {path: FileStamp.of(path.stat()) for path in paths}
    parts = [(path, start) for path, stamp in stamps.items() for start in range(0, stamp.size, _READ_BYTES)]
    arena = Arena(_READERS * _READ_BYTES, 0)
    arena.prepare(0, _READERS * _READ_BYTES)

    def read(thread: int, direct: bool) -> int:
        path, start = random.choice(parts)
        nbytes = min(_READ_BYTES, stamps[path].size - start)
        target = arena.bytes.reshape(_READERS, -1)[thread].data
        files.read_exactly(path, stamps[path], start, nbytes, target, direct)
        return nbytes

    try:
        return DriveSpeed(_rate(_READERS, seconds, lambda thread: read(thread, True)), True)
    except files.DirectRefusedError:
        return DriveSpeed(_rate(_READERS, seconds, lambda thread: read(thread, False)), False)
    finally:
        arena.close()


def empty_drive_speed(folder: Path) -> DriveSpeed:
    """Measure a drive that has no model yet, with an unnamed scratch file."""
    with tempfile.TemporaryFile(dir=folder) as file:
        noise = os.urandom(_READ_BYTES)
        file.writelines(noise for _ in range(_SCRATCH_BYTES // _READ_BYTES))
        file.flush()
        os.fsync(file.fileno())
        return drive_speed([Path(f"/proc/self/fd/{file.fileno()}")])
