"""Mapping an arena on a 2 MiB boundary. Linux doesn't by itself, and anywhere else no page of it can be huge."""

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from colibrid.sizes import MIB

# An arena's file is this much longer than its contents, so that a mapping of all of it has room to slide.
SLACK_BYTES = 2 * MIB
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_size_t


def map_arena(descriptor: int, protection: int) -> NDArray[np.uint8]:
    """It is unmapped when the last view of it goes."""
    whole = np.frombuffer(mmap.mmap(descriptor, 0, prot=protection), np.uint8)
    aligned = whole[-whole.ctypes.data % SLACK_BYTES :][: len(whole) - SLACK_BYTES]
    address = aligned.ctypes.data
    if _libc.mmap(address, len(aligned), protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), f"can't map the arena: {os.strerror(ctypes.get_errno())}")
    return aligned
