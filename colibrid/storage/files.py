"""Reading a model's files. They are never written to, and are opened for each read so that a swap is noticed."""

import errno
import mmap
import os
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FileStamp
from colibrid.formats.safetensors import require_size


class DirectRefusedError(ColibriError):
    """The filesystem has no O_DIRECT, or none for this read."""


def aligned_memory(nbytes: int) -> memoryview:
    return memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))


def read_exactly(path: Path, stamp: FileStamp, offset: int, nbytes: int, target: memoryview, direct: bool) -> None:
    """From a file that must still be the one that was indexed. For a direct read, `target` is whole pages."""
    done = 0
    try:
        # Not blocking means nothing for a file, but a pipe in its place would never open.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (os.O_DIRECT if direct else 0))
        try:
            # Checked first too, so that another file's bytes never reach the target.
            _require_same(path, stamp, descriptor)
            while done < nbytes and (count := os.preadv(descriptor, [target[done:]], offset + done)):
                done += count
            _require_same(path, stamp, descriptor)
            if not direct:  # the page cache would hold a second copy, outside the budget
                os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
    except OSError as error:
        kind = DirectRefusedError if direct and error.errno == errno.EINVAL else ColibriError
        raise kind(f"can't read {path}: {error.strerror}") from error
    if done < nbytes:
        raise ColibriError(f"can't read {path}: it ends at byte {offset + done}, before {offset + nbytes}")


def reads_asynchronously(path: Path) -> bool:
    """Whether direct reads of this file can overlap on one thread. On tmpfs or ZFS, submitting one would wait for it.

    A filesystem that can promise not to wait is taken to be such a one.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_DIRECT)
        try:
            os.preadv(descriptor, [aligned_memory(mmap.PAGESIZE)], 0, os.RWF_NOWAIT)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return True


def _require_same(path: Path, stamp: FileStamp, descriptor: int) -> None:
    now = os.fstat(descriptor)
    if not stamp.matches(now):
        require_size(path, stamp.size, now.st_size)
        raise ColibriError(f"{path} has changed since the model was loaded. Load the model again")
