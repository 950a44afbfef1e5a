"""Where the last daemon's log went. It notes that in the state folder, since `logs` is wanted most when it is dead."""

import os
import sys
from contextlib import suppress
from typing import Literal

import msgspec

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.errors import ColibriError
from colibrid.common.home import Home

FORMAT_VERSION = 1
FILE_NAME = "log.json"

Place = Literal["file", "journal", "stderr"]


class _Note(Versioned):
    place: Place


def stderr_is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def note_log_place(home: Home) -> None:
    with suppress(OSError):  # a full drive must not stop the daemon
        is_file = home.log.exists() and os.path.samestat(os.fstat(sys.stderr.fileno()), home.log.stat())
        place: Place = "journal" if stderr_is_journal() else "file" if is_file else "stderr"
        (home.state / FILE_NAME).write_bytes(msgspec.json.encode(_Note(FORMAT_VERSION, place)))


def read_log_place(home: Home) -> Place:
    with suppress(ColibriError):
        return read_versioned(home.state / FILE_NAME, _Note, FORMAT_VERSION).place
    return "file"
