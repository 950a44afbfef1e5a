"""`config.toml`. A flag beats its variable, which beats this file."""

import grp
import shutil
from pathlib import Path

import msgspec

from colibrid.common.documents import read_text
from colibrid.common.durations import parse_duration
from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_ram
from colibrid.common.sizes import GIB, SizeOrAuto, parse_size, parse_size_or_auto

DEFAULT_KV_DISK_BYTES = 16 * GIB


def parse_group(text: str) -> int:
    try:
        return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else grp.getgrnam(text).gr_gid
    except (KeyError, ValueError):
        raise ColibriError(f"there is no group named {text!r}") from None


class Settings(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    ram: str | int | None = None
    vram: str | int = 0
    share_vram: bool = False
    kv_disk: str | int | None = None
    group: str | int | None = None
    idle_timeout: str | int = 0
    preload: bool = True

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram is None else parse_size(str(self.ram))

    @property
    def vram_wanted(self) -> SizeOrAuto:
        return parse_size_or_auto(str(self.vram))

    @property
    def kv_disk_bytes(self) -> int | None:
        return None if self.kv_disk is None else parse_size(str(self.kv_disk))

    @property
    def group_id(self) -> int | None:
        return None if self.group is None else parse_group(str(self.group))

    @property
    def idle_seconds(self) -> float:
        return parse_duration(str(self.idle_timeout))


def read_settings(path: Path) -> Settings:
    text = read_text(path) if path.exists() else ""
    try:
        settings = msgspec.toml.decode(text, type=Settings)
        _ = settings.ram_bytes, settings.vram_wanted, settings.kv_disk_bytes, settings.group_id, settings.idle_seconds
    except (msgspec.DecodeError, ColibriError, RecursionError) as error:
        keys = f". The keys are {', '.join(Settings.__struct_encode_fields__)}" if "unknown field" in str(error) else ""
        raise ColibriError(f"{path}: {error}{keys}") from error
    return settings


def choose_budget(flag: int | None, settings: Settings, path: Path) -> tuple[int, str]:
    """The budget that a daemon started now would have, and where that number comes from."""
    if flag is not None:
        return flag, "from --ram or COLIBRI_RAM"
    return default_ram() if settings.ram_bytes is None else (settings.ram_bytes, f"from {path}")


def choose_kv_disk(flag: int | None, settings: Settings, state: Path) -> int:
    chosen = settings.kv_disk_bytes if flag is None else flag
    if chosen is not None:
        return chosen
    drive = shutil.disk_usage(next(folder for folder in (state, *state.parents) if folder.is_dir()))
    return min(DEFAULT_KV_DISK_BYTES, drive.total // 10)
