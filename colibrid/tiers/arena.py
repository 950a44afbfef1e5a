"""One model's shared memory: a sparse memfd that clients map read-only. It starts with the version table.

An expert's word is cleared before its slot is overwritten or freed, and published after its bytes have landed. Those
happen on different threads, and the locks that hand work between them order the stores on every CPU.
"""

import ctypes
import fcntl
import mmap
import os
import threading

import numpy as np

from colibrid.policy.slabs import HUGE_PAGE_BYTES
from colibrid.protocol import PAGE_BYTES, VERSION_SHIFT

_MADV_COLLAPSE = 25
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

# Called through ctypes because the mmap module would hold the GIL while the kernel clears pages.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Arena:
    def __init__(self, nbytes: int, experts: int) -> None:
        self._nbytes = nbytes
        self._descriptor = os.memfd_create("colibrid-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self._descriptor, nbytes)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        # With a memfd's default mode, whoever had the read-only descriptor could reopen it for writing.
        os.fchmod(self._descriptor, 0o400)
        self.read_only_descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        self.bytes = np.frombuffer(mmap.mmap(self._descriptor, nbytes), np.uint8)
        self._words = self.bytes[: 8 * experts].view(np.uint64)
        self._versions = [0] * experts
        self._prepared: set[int] = set()
        self._preparing = threading.Lock()

    @property
    def used_bytes(self) -> int:
        return os.fstat(self._descriptor).st_blocks * 512

    @property
    def resident_experts(self) -> int:
        return int(np.count_nonzero(self._words))

    def is_published(self, expert: int) -> bool:
        return bool(self._words[expert])

    def publish(self, expert: int, offset: int) -> None:
        self._versions[expert] += 1
        self._words[expert] = self._versions[expert] << VERSION_SHIFT | offset // PAGE_BYTES

    def withdraw(self, expert: int) -> None:
        self._words[expert] = 0

    def prepare(self, offset: int, nbytes: int) -> None:
        """Back a range with huge pages where the kernel offers them: a new client then has few faults to take."""
        for page in range(offset - offset % HUGE_PAGE_BYTES, offset + nbytes, HUGE_PAGE_BYTES):
            with self._preparing:
                if page not in self._prepared:
                    self._prepared.add(page)
                    _libc.fallocate(self._descriptor, 0, page, PAGE_BYTES)  # an empty range won't collapse
                    _libc.madvise(self.bytes.ctypes.data + page, HUGE_PAGE_BYTES, _MADV_COLLAPSE)

    def free(self, offset: int, nbytes: int) -> None:
        self._prepared.difference_update(range(offset, offset + nbytes, HUGE_PAGE_BYTES))
        if _libc.fallocate(self._descriptor, _PUNCH_HOLE, offset, nbytes):
            raise OSError(ctypes.get_errno(), "can't give the arena's memory back")

    def close(self) -> None:
        """The memory goes back even if some process still has the arena mapped."""
        self.free(0, self._nbytes)
        os.close(self.read_only_descriptor)
        os.close(self._descriptor)
        del self.bytes, self._words
