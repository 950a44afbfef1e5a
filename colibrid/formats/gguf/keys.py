"""A GGUF's metadata, checked as it is read."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.header import Metadata

T = TypeVar("T")


class Keys:
    """Those that start with `prefix`."""

    def __init__(self, metadata: Metadata, prefix: str, path: Path) -> None:
        self._metadata, self._prefix, self.path = metadata, prefix, path

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if (value := self._metadata.get(self._prefix + key, default)) is None:
            raise ColibriError(f"{self.path} has no {self._prefix}{key}")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ColibriError(f"{self.path}: {self._prefix}{key} can't be {value!r:.100}. {error}") from error

    def renamed(self, names: dict[str, str], within: str = "") -> dict[str, Any]:
        wanted = {self._prefix + within + theirs: ours for theirs, ours in names.items()}
        return {ours: self._metadata[key] for key, ours in wanted.items() if key in self._metadata}

    def require(self, key: str, supported: tuple[object, ...]) -> None:
        if (value := self._metadata.get(self._prefix + key, supported[0])) not in supported:
            raise ColibriError(f"{self.path} sets {self._prefix}{key} to {value!r:.100}, which is not supported")
