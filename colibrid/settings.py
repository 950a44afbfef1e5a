"""`config.toml`. A flag beats its variable, which beats this file."""

from pathlib import Path

import msgspec

from colibrid.documents import read_text
from colibrid.durations import parse_duration
from colibrid.errors import ColibriError
from colibrid.machine import default_ram
from colibrid.sizes import parse_size


class Settings(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    ram: str | int | None = None
    idle_timeout: str | int = 0

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram is None else parse_size(str(self.ram))

    @property
    def idle_seconds(self) -> float:
        return parse_duration(str(self.idle_timeout))


def read_settings(path: Path) -> Settings:
    text = read_text(path) if path.exists() else ""
    try:
        settings = msgspec.toml.decode(text, type=Settings)
        _ = settings.ram_bytes, settings.idle_seconds
    except (msgspec.DecodeError, ColibriError, RecursionError) as error:
        raise ColibriError(f"{path}: {error}") from error
    return settings


def choose_budget(flag: int | None, settings: Settings, path: Path) -> tuple[int, str]:
    """The budget that a daemon started now would have, and where that number comes from."""
    if flag is not None:
        return flag, "from --ram"
    return default_ram() if settings.ram_bytes is None else (settings.ram_bytes, f"from {path}")
