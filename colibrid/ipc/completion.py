"""Completing the names of models and conversations. It never starts a daemon, and never fails."""

import os
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from colibrid.common.errors import ColibriError
from colibrid.common.home import find_home, sockets_to_try
from colibrid.common.name_list import read_names
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


def known_names(socket: Path | None) -> protocol.Names:
    """From the running daemon, or else from the files of the one that a command would start."""
    for path in sockets_to_try(socket):
        # systemd would start a daemon for a client of the control socket. Only a daemon makes the one beside it.
        with suppress(ColibriError, OSError):
            if Path(f"{path}{protocol.REQUESTS_SUFFIX}").exists():
                with Connection(path) as connection:
                    return connection.ask(protocol.ListNames(), protocol.Names)
    state = find_home().state
    saved = (state / "conversations" / str(os.getuid())).glob("*.json")
    return protocol.Names(read_names(state), sorted(path.stem for path in saved))


def complete_model(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """What begins no name is taken for a path."""
    names = [name for name in known_names(context.params.get("socket")).models if name.startswith(typed)]
    return [CompletionItem(name) for name in names] or [CompletionItem(typed, type="file")]


def complete_conversation(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return [name for name in known_names(context.params.get("socket")).conversations if name.startswith(typed)]
