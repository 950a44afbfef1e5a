"""One model's shared memory: a sparse memfd that clients map read-only. It starts with the version tables.

An expert's word is cleared before its slot is overwritten or freed, and published after its bytes have landed. Those
happen on different threads, and the locks that hand work between them order the stores on every CPU.
"""

import ctypes
import fcntl
import mmap
import os
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from colibrid.cache import numa
from colibrid.common.machine import memory_nodes
from colibrid.common.mapping import SLACK_BYTES, map_arena, punch_hole
from colibrid.common.sizes import round_up
from colibrid.ipc.protocol import PAGE_BYTES, VERSION_SHIFT
from colibrid.ipc.signals import SIGNAL_BYTES, Signals, signals_start
from colibrid.policy.slabs import HUGE_PAGE_BYTES

_MADV_COLLAPSE = 25
_LOCKS = 61  # With this many, threads that prepare different pages seldom share a lock.

# Called through ctypes because the mmap module would hold the GIL while the kernel clears pages.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def table_bytes(experts: int) -> int:
    """The size of RAM's version table, VRAM's and the signals together, in whole pages."""
    return round_up(signals_start(experts) + SIGNAL_BYTES, PAGE_BYTES)


class VersionTable:
    def __init__(self, words: NDArray[np.uint64]) -> None:
        self._words = words.data
        self._versions = [0] * len(words)

    @property
    def residency(self) -> NDArray[np.bool_]:
        return np.asarray(self._words) > 0

    def is_published(self, expert: int) -> bool:
        return bool(self._words[expert])

    def publish(self, expert: int, offset: int) -> None:
        self._versions[expert] += 1
        self._words[expert] = self._versions[expert] << VERSION_SHIFT | offset // PAGE_BYTES

    def unpublish(self, expert: int) -> None:
        self._words[expert] = 0


class Arena:
    def __init__(self, nbytes: int, experts: int) -> None:
        self._nbytes = nbytes
        self._descriptor = os.memfd_create("colibrid-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self._descriptor, nbytes + SLACK_BYTES)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        # With a memfd's default mode, whoever had the read-only descriptor could reopen it for writing.
        os.fchmod(self._descriptor, 0o400)
        self.read_only_descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        self.bytes = map_arena(self._descriptor, mmap.PROT_READ | mmap.PROT_WRITE)
        self.memory = self.bytes.data
        words = self.bytes.view(np.uint64)
        self.ram = VersionTable(words[:experts])
        self.vram = VersionTable(words[experts : 2 * experts])
        self.address: int = self.bytes.ctypes.data
        self.signals = Signals(self.address, experts)
        self._prepared: set[int] = set()
        self._preparing = [threading.Lock() for _ in range(_LOCKS)]
        nodes = memory_nodes()
        is_interleaved = len(nodes) > 1 and numa.interleave(self.address, nbytes, nodes)
        self._nodes = len(nodes) if is_interleaved else 1

    @property
    def used_bytes(self) -> int:
        return os.fstat(self._descriptor).st_blocks * 512

    def preparer(self, start: int) -> Callable[[int, int], object]:
        return lambda offset, nbytes: self.prepare(start + offset, nbytes)

    def prepare(self, offset: int, nbytes: int) -> bool:
        """Back a range with huge pages, and say if the kernel agreed. A new client then has few faults to take."""
        agreed = True
        for number in range(offset // HUGE_PAGE_BYTES, -(-(offset + nbytes) // HUGE_PAGE_BYTES)):
            page = number * HUGE_PAGE_BYTES
            with self._preparing[number % _LOCKS]:
                if page not in self._prepared:
                    # An empty range won't collapse. The small page that is touched also decides the huge one's node.
                    self.bytes.item(page + number % self._nodes * PAGE_BYTES)
                    agreed &= not _libc.madvise(self.address + page, HUGE_PAGE_BYTES, _MADV_COLLAPSE)
                    self._prepared.add(page)
        return agreed

    def is_prepared(self, offset: int, nbytes: int) -> bool:
        return self._prepared.issuperset(range(offset - offset % HUGE_PAGE_BYTES, offset + nbytes, HUGE_PAGE_BYTES))

    def free(self, offset: int, nbytes: int) -> None:
        self._prepared.difference_update(range(offset, offset + nbytes, HUGE_PAGE_BYTES))
        punch_hole(self._descriptor, offset, nbytes)

    def close(self) -> None:
        """The memory goes back even if some process still has the arena mapped."""
        self.free(0, self._nbytes + SLACK_BYTES)
        os.close(self.read_only_descriptor)
        os.close(self._descriptor)
        del self.bytes, self.memory, self.ram, self.vram, self.signals
