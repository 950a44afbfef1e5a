"""What the `mmap` module can't do with shared memory."""

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from colibrid.common.sizes import MIB

# An arena's file is this much longer than its contents, so that its mapping can be moved to a 2 MiB boundary.
SLACK_BYTES = 2 * MIB
_MAP_FIXED = 0x10
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_size_t
_libc.mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def map_arena(descriptor: int, protection: int) -> NDArray[np.uint8]:
    """Map an arena on a 2 MiB boundary, as huge pages need. It is unmapped when its last view is freed."""
    whole = np.frombuffer(mmap.mmap(descriptor, 0, prot=protection), np.uint8)
    aligned = whole[-whole.ctypes.data % SLACK_BYTES :][: len(whole) - SLACK_BYTES]
    address = aligned.ctypes.data
    if _libc.mmap(address, len(aligned), protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), f"can't map the arena: {os.strerror(ctypes.get_errno())}")
    return aligned


def set_writable(address: int, nbytes: int, is_writable: bool) -> None:
    protection = mmap.PROT_READ | mmap.PROT_WRITE if is_writable else mmap.PROT_READ
    if _libc.mprotect(address, nbytes, protection):
        raise OSError(ctypes.get_errno(), f"can't protect shared memory: {os.strerror(ctypes.get_errno())}")


def punch_hole(descriptor: int, offset: int, nbytes: int) -> None:
    if _libc.fallocate(descriptor, _PUNCH_HOLE, offset, nbytes):
        raise OSError(ctypes.get_errno(), "can't give shared memory back")
