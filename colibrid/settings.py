"""`config.toml`. A flag beats its variable, which beats this file."""

from pathlib import Path

import msgspec

from colibrid.documents import read_text
from colibrid.errors import ColibriError
from colibrid.sizes import parse_size


class Settings(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    ram: str | int | None = None

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram is None else parse_size(str(self.ram))


def read_settings(path: Path) -> Settings:
    text = read_text(path) if path.exists() else ""
    try:
        settings = msgspec.toml.decode(text, type=Settings)
        _ = settings.ram_bytes
    except (msgspec.DecodeError, ColibriError, RecursionError) as error:
        raise ColibriError(f"{path}: {error}") from error
    return settings
