"""Where results go. A file only grows by whole lines, except that a kill may leave a part of the last one."""

import fcntl
import os
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from colibrid.common.durable import durable_file, sync_folder
from colibrid.common.errors import ColibriError


class Output:
    """A pipe, a terminal or stdout. It can't be read back, so there is nothing to resume."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self._descriptor = descriptor

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, lines: bytes) -> None:
        rest = memoryview(lines)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def close(self) -> None:
        os.close(self._descriptor)


class OutputFile(Output):
    """It is locked while it is open. The kernel ends the lock with this process, however that ends."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666), str(path))
        self._path = path.resolve()

    def lock(self) -> None:
        busy = ColibriError(f"another batch is writing {self.name}. Wait for it, or choose another --output")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        if not self._is_in_place:  # that batch has just replaced it
            raise busy
        sync_folder(self._path.parent)

    @property
    def _is_in_place(self) -> bool:
        return self._path.exists() and os.path.samestat(os.fstat(self._descriptor), self._path.stat())

    def lines(self, max_bytes: int = -1) -> Iterator[bytes]:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            while line := file.readline(max_bytes):
                yield line

    def write(self, lines: bytes) -> None:
        if not os.fstat(self._descriptor).st_nlink:
            raise ColibriError(f"{self.name} was deleted or replaced. Run the command again")
        try:
            super().write(lines)
            os.fdatasync(self._descriptor)
        except OSError as error:
            raise ColibriError(
                f"can't write {self.name}: {error.strerror}. Once that is mended, the same command resumes"
            ) from error

    def cut_last(self, nbytes: int) -> None:
        os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - nbytes)

    def remove_lines(self, numbers: Collection[int]) -> None:
        """Replace the file with a copy that lacks these. The copy is locked before it gets the name."""
        with durable_file(self._path) as copy:
            os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(self._descriptor).st_mode))
            fcntl.flock(copy, fcntl.LOCK_EX)
            copy.writelines(line for number, line in enumerate(self.lines(), 1) if number not in numbers)
            descriptor = os.dup(copy.fileno())
        os.close(self._descriptor)
        self._descriptor = descriptor
        sync_folder(self._path.parent)


@contextmanager
def open_output(path: Path | None) -> Iterator[Output]:
    if path is None:
        output = Output(os.dup(sys.stdout.fileno()), "stdout")
    elif path.exists() and not path.is_file():
        output = Output(os.open(path, os.O_WRONLY), str(path))
    else:
        output = OutputFile(path)
    with closing(output):
        if isinstance(output, OutputFile):
            output.lock()
        yield output
