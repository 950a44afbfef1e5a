"""Finding damage in the index without opening it.

LMDB maps its file and trusts what it finds there, so a short or scrambled file would kill the process that opens it.
"""

import hashlib
import mmap
import struct
from contextlib import suppress
from pathlib import Path

import lmdb.verify
import msgspec
import xxhash

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FileStamp
from colibrid.storage.index_backup import backup_path

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"
CHECKSUM_FILE = "checksum.json"
CHECKSUM_FORMAT_VERSION = 1

_PAGE_BYTES = min(mmap.PAGESIZE, 1 << 15)  # as LMDB chooses it
_PAGE_HEADER = struct.Struct("=Q2xHI")  # its number, its flags, and the page count of a large value that starts here
_OVERFLOW_PAGE = 4
_ATTEMPTS = 3


class _Checksum(Versioned):
    """The checksum of the index's file as a daemon closed it. LMDB has none of its own."""

    header: str  # of its first two pages, which every commit changes
    whole: str


def _checksum_of(path: Path) -> _Checksum:
    with path.open("rb") as file:
        header = xxhash.xxh3_64_hexdigest(file.read(2 * _PAGE_BYTES))
        file.seek(0)
        whole = hashlib.file_digest(file, "sha256").hexdigest()
    return _Checksum(CHECKSUM_FORMAT_VERSION, header, whole)


def record_checksum(folder: Path) -> None:
    """Call it once the index is closed. Whoever opens it again deletes the checksum."""
    write_durably(folder / CHECKSUM_FILE, [msgspec.json.encode(_checksum_of(folder / DATA_FILE))])


def matches_checksum(folder: Path) -> bool | None:
    """None if there is no checksum for the file's last commit, as after a crash."""
    with suppress(ColibriError, FileNotFoundError):
        recorded = read_versioned(folder / CHECKSUM_FILE, _Checksum, CHECKSUM_FORMAT_VERSION)
        found = _checksum_of(folder / DATA_FILE)
        if found.header == recorded.header:
            return found.whole == recorded.whole
    return None


def _ends_within_a_value(path: Path, size: int) -> bool:
    """`lmdb.verify` looks only at the first page of a large value, and a good file may lack its last free pages."""
    page_count = size // _PAGE_BYTES
    with path.open("rb") as file:
        for page in range(page_count):
            number, flags, length = _PAGE_HEADER.unpack_from(file.read(_PAGE_BYTES).ljust(_PAGE_HEADER.size))
            if (number, flags) == (page, _OVERFLOW_PAGE) and page + length > page_count:
                return True
    return False


def _examine(folder: Path, size: int) -> str | None:
    if not size:
        return "it is empty"
    is_unchanged = matches_checksum(folder)
    if is_unchanged:
        return None
    if size % _PAGE_BYTES or _ends_within_a_value(folder / DATA_FILE, size):
        return f"it is cut short, at {size} bytes"
    try:
        problems = lmdb.verify.verify(str(folder))  # type: ignore[no-untyped-call]
    except (lmdb.verify.VerifyError, struct.error, IndexError) as error:
        problems = [str(error)]
    if problems:
        return f"it is cut short or overwritten ({problems[0]})"
    return None if is_unchanged is None else "it has changed since the daemon closed it"


def find_damage(folder: Path) -> str | None:
    """What is wrong with the index in this folder, if anything. It writes nothing, and a daemon may be running."""
    path = folder / DATA_FILE
    if not path.exists():
        return f"{path} is missing" if backup_path(folder).exists() else None
    for _ in range(_ATTEMPTS):
        before = FileStamp.of(path.stat())
        problem = _examine(folder, before.size)
        if not problem:
            return None
        if FileStamp.of(path.stat()) == before:  # or else a commit came in between, and what we read means nothing
            return f"{path} is damaged: {problem}"
    return None
