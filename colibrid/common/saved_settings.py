"""The settings that a daemon was started with. They stay on disk until `stop`, so one that dies comes back with them.

They lie in the state folder. A link beside the socket leads there, for clients that know nothing but the socket.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.durable import sync_folder, write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import Home
from colibrid.common.log_place import note_log_place
from colibrid.common.sizes import MIB, SizeOrAuto, format_flag

FORMAT_VERSION = 1
FILE_NAME = "settings.json"
# What a daemon takes from its environment without having a flag for it. The first four choose the state folder.
_STATE_VARIABLES = ("COLIBRI_HOME", "STATE_DIRECTORY", "XDG_STATE_HOME", "HOME")
_OTHER_VARIABLES = (
    "CONFIGURATION_DIRECTORY",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
)


class Flags(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `serve` was told by a flag or by its variable. For the rest, config.toml is read again at each start."""

    ram: int | None = None
    vram: SizeOrAuto | None = None
    share_vram: bool | None = None
    kv_disk: int | None = None
    group: int | None = None
    idle_timeout: float | None = None
    preload: bool | None = None

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def without(self, other: "Flags") -> "Flags":
        return Flags(**{name: value for name, value in self.values().items() if name not in other.values()})

    def arguments(self) -> list[str]:
        """As a command line."""
        return [_argument(name.replace("_", "-"), value) for name, value in self.values().items()]


def _argument(flag: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, float):
        return f"--{flag}={value:f}".rstrip("0").rstrip(".")
    if isinstance(value, int) and flag != "group" and value > 0 and value % MIB == 0:
        return f"--{flag}={format_flag(value)}"
    return f"--{flag}={value}"


class SavedSettings(Versioned):
    flags: Flags
    environment: dict[str, str]  # percent-encoded, since a path need not be UTF-8

    def variables(self, names: tuple[str, ...] = _OTHER_VARIABLES) -> dict[str, str]:
        return {name: os.fsdecode(unquote_to_bytes(value)) for name, value in self.environment.items() if name in names}


def current_environment(home: Home) -> dict[str, str]:
    found = {name: os.environ[name] for name in _STATE_VARIABLES + _OTHER_VARIABLES if name in os.environ}
    if found.get("COLIBRI_HOME"):
        found["COLIBRI_HOME"] = str(home.config.parent)  # absolute, since a daemon leaves the current folder
    return found


def _link(home: Home) -> Path:
    return home.socket.with_name(f"{home.socket.name}.settings")


def remember(home: Home, flags: Flags) -> None:
    """Record how this daemon was started, once it holds the lock."""
    note_log_place(home)
    environment = {name: quote(os.fsencode(value)) for name, value in current_environment(home).items()}
    data = msgspec.json.encode(SavedSettings(FORMAT_VERSION, flags, environment))
    path = home.state / FILE_NAME
    write_durably(path, [data])
    sync_folder(home.state)
    _link(home).unlink(missing_ok=True)
    # Relative, so that a copy of a COLIBRI_HOME doesn't lead back to the original.
    _link(home).symlink_to(os.path.relpath(path.resolve(), home.socket.parent.resolve()))


def restore(home: Home) -> SavedSettings | None:
    """A file that can't be read is an error: the defaults might save prompts that the user wants off the disk."""
    path = home.state / FILE_NAME
    try:
        return read_versioned(path, SavedSettings, FORMAT_VERSION) if path.exists() else None
    except ColibriError as error:
        raise ColibriError(f"can't read the last daemon's settings: {error}. `colibrid stop` forgets them") from error


def last_served(home: Home) -> Home:
    """With the state folder of the daemon that last served this socket. Another user's link is not followed."""
    with suppress(OSError):
        if _link(home).lstat().st_uid == os.getuid() and _link(home).exists():
            return home._replace(state=_link(home).resolve().parent)
    return home


def for_restart(home: Home, environment: dict[str, str]) -> tuple[Home, dict[str, str]]:
    """If a daemon has died, its folders and variables take the place of those of the client that restarts it."""
    served = last_served(home)
    last = restore(served)
    if not last:
        return home, environment
    # Where the client's own variables lead to that state folder, they stay: it may have been moved since.
    is_own = served.state.resolve() == home.state.resolve()
    names = _OTHER_VARIABLES if is_own else _STATE_VARIABLES + _OTHER_VARIABLES
    dropped = {*names, *(f"COLIBRI_{name.upper()}" for name in Flags.__struct_fields__)}
    return served, {name: value for name, value in environment.items() if name not in dropped} | last.variables(names)


def forget(home: Home) -> None:
    for path in (home.state / FILE_NAME, _link(home)):
        path.unlink(missing_ok=True)


def forget_if_dead(home: Home) -> bool:
    """Whether there was anything to forget. A daemon that serves these folders at another socket keeps its settings."""
    home = last_served(home)
    if not (home.state / FILE_NAME).exists():
        return False
    with home.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        forget(home)
    return True
