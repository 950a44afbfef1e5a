"""`logs`: the daemon's log, from its file or from the journal."""

import collections
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import click

from colibrid.common.errors import ColibriError
from colibrid.common.home import SYSTEM_SOCKET, find_home, sockets_to_try
from colibrid.common.log_place import read_log_place
from colibrid.common.saved_settings import last_served
from colibrid.common.terminal import say, socket_option

POLL_SECONDS = 0.2


def _show_journal(unit_flag: str, lines: int | None, follow: bool) -> NoReturn:
    command = [
        "journalctl",
        f"{unit_flag}=colibrid.service",
        "--no-pager",
        f"--lines={'all' if lines is None else lines}",
    ]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and journalctl would inherit that
    try:
        os.execvp(command[0], [*command, *(["--follow"] if follow else [])])
    except FileNotFoundError:
        raise ColibriError("the log is in systemd's journal, and journalctl is not on your PATH") from None


def _is_replaced(file: BinaryIO, path: Path) -> bool:
    """A starting daemon moves a long log aside, and a user may empty it."""
    with suppress(FileNotFoundError):
        found = path.stat()
        return not os.path.samestat(found, os.fstat(file.fileno())) or found.st_size < file.tell()
    return False


def _show_file(path: Path, lines: int | None, follow: bool) -> None:
    output = sys.stdout.buffer
    with path.open("rb") as file:
        output.writelines(file if lines is None else collections.deque(file, lines))
        output.flush()
        while follow and not _is_replaced(file, path):
            time.sleep(POLL_SECONDS)
            output.write(file.read())
            output.flush()


@click.command()
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines, until Ctrl-C.")
@click.option("--lines", "-n", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N. [default: all]")
@socket_option
def logs(follow: bool, lines: int | None, socket: Path | None) -> None:
    """Print the daemon's log, whether it is running or not."""
    home = last_served(find_home(socket))
    if next(filter(os.path.exists, sockets_to_try(socket)), home.socket) == SYSTEM_SOCKET:
        _show_journal("--unit", lines, follow)
    place = read_log_place(home)
    if place == "journal":
        _show_journal("--user-unit", lines, follow)
    if place == "stderr":
        say("The last daemon ran in the foreground, so its log went to its own stderr. This is that of the others.")
    if not home.log.exists():
        if not follow:
            raise ColibriError(f"there is no log yet at {home.log}. `colibrid serve --detach` begins one")
        say(f"Waiting for {home.log}")
        while not home.log.exists():
            time.sleep(POLL_SECONDS)
    _show_file(home.log, lines, follow)
    while follow:
        _show_file(home.log, None, follow)
