"""A copy of the registered models' names, from which a shell completes them without a daemon."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.errors import ColibriError

FORMAT_VERSION = 1
FILE_NAME = "model-names.json"


class _NameList(Versioned):
    names: list[str]


def write_names(state: Path, names: Iterable[str]) -> None:
    """Each daemon writes it anew when it starts, so it isn't synced, and a full drive stops nothing."""
    with suppress(OSError):
        (state / FILE_NAME).write_bytes(msgspec.json.encode(_NameList(FORMAT_VERSION, sorted(names))))


def read_names(state: Path) -> list[str]:
    with suppress(ColibriError):
        return read_versioned(state / FILE_NAME, _NameList, FORMAT_VERSION).names
    return []
