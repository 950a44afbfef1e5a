"""Where state lives: under COLIBRI_HOME if it is set, else in systemd's directories, else where XDG says."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import platformdirs

from colibrid.common.errors import ColibriError

SOCKET_NAME = "colibrid.sock"
SYSTEM_SOCKET = Path("/run/colibrid", SOCKET_NAME)


class Home(NamedTuple):
    models: Path
    state: Path
    socket: Path
    config: Path

    @property
    def log(self) -> Path:
        return self.state / "daemon.log"

    @property
    def lock(self) -> Path:
        """The running daemon holds it."""
        return self.state / "daemon.lock"


def require_linux() -> None:
    if sys.platform != "linux":
        raise ColibriError("colibrid runs only on Linux for now. On Windows, use WSL2")


def find_home(socket: Path | None = None) -> Home:
    require_linux()
    if folder := os.environ.get("COLIBRI_HOME"):
        root = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111  (Path's own raises for an unknown user)
        home = Home(root / "models", root / "state", root / "run" / SOCKET_NAME, root / "config.toml")
    else:
        dirs = platformdirs.PlatformDirs("colibrid")
        state = Path(os.environ.get("STATE_DIRECTORY") or dirs.user_state_path)
        session = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
        # Without a runtime folder, use our own: in /tmp another user could get there first.
        runtime = os.environ.get("RUNTIME_DIRECTORY") or (
            session / "colibrid" if os.access(session, os.W_OK) else state
        )
        models = state if "STATE_DIRECTORY" in os.environ else dirs.user_data_path
        config = Path(os.environ.get("CONFIGURATION_DIRECTORY") or dirs.user_config_path)
        home = Home(models / "models", state, Path(runtime, SOCKET_NAME), config / "config.toml")
    return home._replace(socket=socket.absolute()) if socket else home


def sockets_to_try(socket: Path | None) -> list[Path]:
    chosen = socket or os.environ.get("COLIBRI_HOME")
    shared = not chosen and os.access(SYSTEM_SOCKET, os.W_OK)
    return [find_home(socket).socket, *([SYSTEM_SOCKET] if shared else [])]


def make_private(folder: Path) -> Path:
    """Folders that exist keep their mode: it may be an admin's choice."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder
