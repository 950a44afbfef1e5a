"""`service`: installing and removing the systemd units, which lie in `units/`."""

import os
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import click
import platformdirs

from colibrid.common.errors import ColibriError, NoDaemonError
from colibrid.common.home import find_home
from colibrid.common.terminal import say
from colibrid.ipc.connection import Connection, OtherProtocolError
from colibrid.ipc.launch import ALREADY_RUNNING

SOURCES = Path(__file__).with_name("units")
UNITS = ("colibri-api.service", "colibrid.service", "colibrid.socket")
SYSTEM_UNITS = Path("/etc/systemd/system")
SYSTEM_USERS = Path("/etc/sysusers.d/colibri.conf")
SYSTEM_PATH = "/usr/local/bin:/usr/bin"  # where the units look for our commands

_system_option = click.option("--system", "is_system", is_flag=True, help="The one that a group shares. Needs root.")


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise ColibriError(f"a service needs systemd, and there is no {command[0]}") from None
    if done.returncode:
        raise ColibriError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _systemctl(is_system: bool, *arguments: str) -> str:
    return _run("systemctl", "--system" if is_system else "--user", *arguments)


def _unit_folder(is_system: bool) -> Path:
    if is_system and os.geteuid():
        raise ColibriError("--system needs root. Run this with sudo")
    return SYSTEM_UNITS if is_system else platformdirs.user_config_path("systemd") / "user"


def _user_unit(name: str) -> str:
    """It looks in this installation first, so that any virtual environment works."""
    text = (SOURCES / "user" / name).read_text()
    own = sysconfig.get_path("scripts")
    if not Path(own, "colibrid").exists():  # after `pip install --user`
        return text
    if ":" in own or not own.isprintable():
        raise ColibriError(f"{own!r} can't be on a unit's PATH. Install colibrid in another folder")
    escaped = own.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    search = f"%h/.local/bin:{SYSTEM_PATH}"
    return text.replace(f"Environment=PATH={search}", f'Environment="PATH={escaped}:{search}"')


def _is_daemon_running() -> bool:
    with suppress(NoDaemonError):
        with suppress(OtherProtocolError):
            Connection(find_home().socket).close()
        return True
    return False


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link, as a masked unit is
    path.write_text(text)
    path.chmod(0o644)


@click.group(short_help="Install or remove the systemd units.")
def service() -> None:
    """Let systemd run the daemon: from boot or login, with a watchdog and the journal."""


@service.command()
@_system_option
def install(is_system: bool) -> None:
    """Install the units, and start the daemon's. The HTTP API's is left off."""
    folder = _unit_folder(is_system)
    if is_system and not shutil.which("colibrid", path=SYSTEM_PATH):
        raise ColibriError(f"the units look for colibrid in {SYSTEM_PATH}. Link it and colibri-client there")
    if not is_system and os.environ.get("COLIBRI_HOME"):
        raise ColibriError("with COLIBRI_HOME, your commands would not find the service. Unset it")
    texts = {name: (SOURCES / "system" / name).read_text() if is_system else _user_unit(name) for name in UNITS}
    # This also fails where systemd isn't running, before anything is written.
    was_active = _systemctl(is_system, "show", "--property=ActiveState", "--value", "colibrid.socket") == "active"
    if is_system:
        _write(SYSTEM_USERS, (SOURCES / "system/colibri.sysusers").read_text())
        _run("systemd-sysusers", SYSTEM_USERS.name)
    elif not was_active and _is_daemon_running():
        raise ColibriError(f"{ALREADY_RUNNING}, and the service can't start beside it. `colibrid stop` ends it")
    for name, text in texts.items():
        _write(folder / name, text)
    _systemctl(is_system, "daemon-reload")
    _systemctl(is_system, "enable", "--now", "colibrid.socket", "colibrid.service")
    restart = " One that was running goes on as it was until `colibrid stop`." if was_active else ""
    say(f"Installed the units in {folder}, and enabled the daemon.{restart}")


@service.command()
@_system_option
def uninstall(is_system: bool) -> None:
    """Stop the services and remove their units. Models, conversations and settings stay."""
    folder = _unit_folder(is_system)
    installed = [name for name in UNITS if (folder / name).exists()]
    if not installed:
        say(f"No unit of ours is in {folder}.")
        return
    _systemctl(is_system, "disable", "--now", *installed)
    for name in installed:
        (folder / name).unlink()
    if is_system:
        SYSTEM_USERS.unlink(missing_ok=True)
    _systemctl(is_system, "daemon-reload")
    say(f"Removed the units from {folder}. Models, conversations and settings stay.")
