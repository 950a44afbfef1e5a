"""Writing files that survive a crash, into a folder that has room and no other writer."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from colibrid.errors import ColibriError
from colibrid.sizes import format_size


def require_space(target: Path, nbytes: int, purpose: str, other_way: str) -> None:
    if nbytes > (free := shutil.disk_usage(target).free):
        raise ColibriError(
            f"{purpose} needs {format_size(nbytes)} in {target}, which has {format_size(free)} free. "
            f"Free {format_size(nbytes - free)}, or {other_way}"
        )


@contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ColibriError(f"another `colibrid {command}` is writing {folder}") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """It appears whole or not at all."""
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


def write_label(path: Path, label: msgspec.Struct) -> None:
    write_durably(path, [msgspec.json.format(msgspec.json.encode(label)), b"\n"])
