"""Writing into a folder that has room and no other writer."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size


def names_in(folder: Path) -> set[str]:
    """The root of an empty file system has none."""
    return {path.name for path in folder.glob("*")} - {"lost+found"}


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


def write_metadata(path: Path, metadata: msgspec.Struct) -> None:
    write_durably(path, [msgspec.json.format(msgspec.json.encode(metadata)), b"\n"])
