"""Writing files that survive a crash."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from colibrid.common.errors import ColibriError


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically: it appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it will be read directly
        partial.replace(path)
    except OSError as error:
        raise ColibriError(f"can't write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_durably(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    with durable_file(path) as file:
        file.writelines(parts)


def sync_folder(folder: Path) -> None:
    """Sync a folder, so that a new name in it survives a loss of power too."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
