"""A GGUF's metadata, checked as it is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from colibrid.common.errors import ColibriError

T = TypeVar("T")


class Keys:
    """The keys that start with `prefix`. The methods take them without it."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str, path: Path) -> None:
        self._metadata = metadata
        self._prefix = prefix
        self.path = path

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._metadata.get(self._prefix + key, default)
        if value is None:
            raise ColibriError(f"{self.path} has no {self._prefix}{key}")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ColibriError(f"{self.path}: {self._prefix}{key} can't be {value!r:.100}. {error}") from error

    def get_each(self, key: str, kind: type[T]) -> list[T]:
        """For a key that has a value for each layer, or else one for all."""
        is_list = isinstance(self.raw(key), list)
        return self.get(key, list[kind]) if is_list else [self.get(key, kind)]  # type: ignore[valid-type]

    def raw(self, key: str) -> object:
        """For a key that may have one of several types. None if it is absent."""
        return self._metadata.get(self._prefix + key)

    def renamed(self, names: dict[str, str], within: str = "") -> dict[str, Any]:
        """The values of the keys that are present, under new names. `names` maps GGUF's names to ours."""
        wanted = {self._prefix + within + theirs: ours for theirs, ours in names.items()}
        return {ours: self._metadata[key] for key, ours in wanted.items() if key in self._metadata}

    def require(self, key: str, supported: tuple[object, ...]) -> None:
        value = self._metadata.get(self._prefix + key, supported[0])
        if value not in supported:
            raise ColibriError(f"{self.path} sets {self._prefix}{key} to {value!r:.100}, which is not supported")
