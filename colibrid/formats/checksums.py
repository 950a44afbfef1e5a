"""The checksums of a model's blocks, and the file that keeps them for weights that are served in place.

docs/formats.md describes the file.
"""

import logging
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibrid.common.documents import require_format
from colibrid.common.durable import sync_folder, write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum

log = logging.getLogger(__name__)

MAGIC = b"CLBRDSUM"
FORMAT_VERSION = 1
UNRECORDED = 0
# A write survives the daemon's death at once. The sync that makes it survive a power cut is shared by many reads.
SYNC_SECONDS = 1.0
_HEADER = struct.Struct("<8sQQQ")  # the magic, the format, the number of blocks, and the checksum of their keys

Words = NDArray[np.uint64]


class ChecksumTable(NamedTuple):
    """Each block's checksum, with a key that says where the block lies."""

    keys: Words
    values: Words

    def values_for(self, keys: Words) -> Words:
        """Blocks keep their checksums when others come or go, as they do with a shard."""
        if not len(self.keys):
            return np.full(len(keys), UNRECORDED, "<u8")
        order = np.argsort(self.keys)
        nearest = order[np.searchsorted(self.keys, keys, sorter=order) % len(order)]
        return np.where(self.keys[nearest] == keys, self.values[nearest], np.uint64(UNRECORDED))


def write_table(path: Path, table: ChecksumTable) -> None:
    keys = table.keys.tobytes()
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(table.keys), checksum(keys))
    write_durably(path, [header, table.values.tobytes(), keys])
    sync_folder(path.parent)


def read_table(path: Path) -> ChecksumTable:
    if not path.is_file():
        raise ColibriError(f"{path} is missing")
    data = path.read_bytes()
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise ColibriError(f"{path} is damaged")
    _, version, count, keys_checksum = _HEADER.unpack_from(data)
    require_format(version, FORMAT_VERSION, path)
    keys_start = _HEADER.size + 8 * count
    if len(data) != keys_start + 8 * count or checksum(data[keys_start:]) != keys_checksum:
        raise ColibriError(f"{path} is damaged")
    return ChecksumTable(np.frombuffer(data, "<u8", count, keys_start), np.frombuffer(data, "<u8", count, _HEADER.size))


class BlockChecksums:
    """What each block must hash to, by its number. Any number of threads may use it at once."""

    def __init__(self, values: bytes, path: Path | None = None) -> None:
        """`path` is a table with these values, which is given every new one."""
        self._values = np.frombuffer(values, "<u8").copy()
        self._path = path
        self._lock = threading.Lock()
        self._is_sync_due = self._has_unsaved = False

    def __bytes__(self) -> bytes:
        return self._values.tobytes()

    def __getitem__(self, number: int) -> int:
        return int(self._values[number])

    def between(self, first: int, end: int) -> list[int]:
        values: list[int] = self._values[first:end].tolist()
        return values

    @property
    def is_complete(self) -> bool:
        return bool(self._values.all())

    def contradicts(self, values: bytes) -> bool:
        """Whether any block has a checksum both here and there, and they differ."""
        others = np.frombuffer(values, "<u8")
        return bool(((self._values != UNRECORDED) & (others != UNRECORDED) & (self._values != others)).any())

    def record(self, first: int, values: list[int] | Words) -> None:
        """For the blocks from number `first` on. A checksum that is already there stays."""
        with self._lock:
            end = first + len(values)
            known = self._values[first:end]
            merged = np.where(known == UNRECORDED, np.array(values, "<u8"), known)
            # The file comes first: another thread may use a block as soon as it sees that it has a checksum.
            if self._has_unsaved:
                self._save(0, np.concatenate([self._values[:first], merged, self._values[end:]]))
            else:
                self._save(first, merged)
            known[:] = merged

    def replace(self, values: bytes) -> None:
        """Take new values, after the table's file has been rewritten."""
        with self._lock:
            self._values = np.frombuffer(values, "<u8").copy()

    def _save(self, first: int, values: Words) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("r+b") as file:
                file.seek(_HEADER.size + 8 * first)
                file.write(values.tobytes())
        except OSError as error:
            if not self._has_unsaved:
                log.warning("can't save new checksums in %s, and will keep trying: %s", self._path, error.strerror)
            self._has_unsaved = True
            return
        self._has_unsaved = False
        if not self._is_sync_due:
            self._is_sync_due = True
            timer = threading.Timer(SYNC_SECONDS, self._sync, [self._path])
            timer.daemon = True
            with suppress(RuntimeError):  # at a limit on tasks, the kernel syncs it in its own time
                timer.start()

    def _sync(self, path: Path) -> None:
        self._is_sync_due = False
        with suppress(OSError), path.open("rb") as file:  # the model may have been removed meanwhile
            os.fsync(file.fileno())
