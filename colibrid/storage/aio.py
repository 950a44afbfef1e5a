"""Linux AIO: many direct reads in one system call. Unlike io_uring, containers and systemd allow it by default."""

import ctypes
import os
import struct
from collections.abc import Sequence

from colibrid.common.syscalls import syscall

# As linux/aio_abi.h has them.
_IOCB = struct.Struct("<Q8xH2xIQQq16x")  # a tag, an operation, a descriptor, a buffer, its length, an offset
_EVENT = struct.Struct("<Q8xq8x")  # the tag, and the result
_PREAD = 0
_PREADV = 7

MAX_REQUESTS = 128  # in flight

# A tag, a descriptor, an offset, and the address and length of each buffer in turn.
Request = tuple[int, int, int, list[int]]


class Aio:
    """One thread at a time may use it. It lasts as long as the process, since destroying one takes many ms."""

    def __init__(self) -> None:
        context = ctypes.c_long()
        result = syscall("io_setup", MAX_REQUESTS, ctypes.addressof(context))
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        self._context = context.value
        self._blocks = ctypes.create_string_buffer(MAX_REQUESTS * _IOCB.size)
        self._events = ctypes.create_string_buffer(MAX_REQUESTS * _EVENT.size)
        first = ctypes.addressof(self._blocks)
        self._pointers = (ctypes.c_size_t * MAX_REQUESTS)(*range(first, first + len(self._blocks), _IOCB.size))

    def submit(self, requests: Sequence[Request]) -> list[tuple[int, int]]:
        """Return the tag and the negative error number of each request that the kernel refuses."""
        vectors = []  # kept until the kernel has copied them
        for number, (tag, descriptor, offset, buffers) in enumerate(requests):
            place = number * _IOCB.size
            if len(buffers) == 2:
                _IOCB.pack_into(self._blocks, place, tag, _PREAD, descriptor, *buffers, offset)
            else:
                vectors.append((ctypes.c_size_t * len(buffers))(*buffers))
                address = ctypes.addressof(vectors[-1])
                _IOCB.pack_into(self._blocks, place, tag, _PREADV, descriptor, address, len(buffers) // 2, offset)
        refused = []
        done = 0
        while done < len(requests):
            result = syscall(
                "io_submit", self._context, len(requests) - done, ctypes.addressof(self._pointers) + 8 * done
            )
            if result <= 0:
                refused.append((requests[done][0], result))
            done += max(1, result)
        return refused

    def wait(self, least: int) -> list[tuple[int, int]]:
        """The tags of the requests that have ended, each with its count of bytes or its negative error number."""
        count = syscall("io_getevents", self._context, least, MAX_REQUESTS, ctypes.addressof(self._events))
        if count < 0:
            raise OSError(-count, os.strerror(-count))
        return list(_EVENT.iter_unpack(memoryview(self._events)[: count * _EVENT.size]))
