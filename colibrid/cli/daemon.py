"""Commands that run, watch and stop the daemon."""

import logging
from contextlib import suppress
from pathlib import Path

import click

from colibrid import protocol
from colibrid.connection import connect
from colibrid.errors import ColibriError, NoDaemonError
from colibrid.home import find_home
from colibrid.launch import ALREADY_RUNNING, start_daemon
from colibrid.machine import available_memory, default_ram
from colibrid.settings import read_settings
from colibrid.sizes import format_size, parse_size
from colibrid.terminal import json_option, print_json, say, socket_option


def _size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ColibriError as error:
        raise click.BadParameter(str(error)) from error


@click.command()
@click.option(
    "--ram",
    metavar="SIZE",
    envvar="COLIBRI_RAM",
    show_envvar=True,
    callback=_size,
    help="Memory for all models, such as 8G. By default, most of what is available.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once ready.")
@socket_option
def serve(ram: int | None, detach: bool, socket: Path | None) -> None:
    """Run the daemon."""
    home = find_home(socket)
    configured = read_settings(home.config).ram_bytes
    if ram is not None:
        budget, origin = ram, "from --ram"
    else:
        budget, origin = default_ram() if configured is None else (configured, f"from {home.config}")
    if budget > (available := available_memory()[0]):
        say(f"Warning: the budget is {format_size(budget)}, but only {format_size(available)} is available.")
    if detach:
        _serve_detached(socket, ram)
    else:
        from colibrid.daemon import server

        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%F %T")
        server.serve(home, budget, origin)


def _serve_detached(socket: Path | None, ram: int | None) -> None:
    connection, is_ours = start_daemon(socket, [] if ram is None else ["--ram", str(ram)])
    with connection:
        if not is_ours:
            raise ColibriError(f"{ALREADY_RUNNING} (pid {connection.daemon_pid}). `colibrid stop` ends it")
        budget = connection.ask(protocol.GetStatus(), protocol.Status).ram.budget_bytes
    say(f"Started the daemon (pid {connection.daemon_pid}) with a budget of {format_size(budget)}.")


@click.command()
@json_option
@socket_option
def status(as_json: bool, socket: Path | None) -> None:
    """Show what is in memory, and who is using it."""
    with connect(socket) as connection:
        report = connection.ask(protocol.GetStatus(), protocol.Status)
    if as_json:
        print_json(protocol.plain(report))
    else:
        from colibrid.cli.views import show_status

        show_status(report)


@click.command()
@socket_option
def stop(socket: Path | None) -> None:
    """Stop the daemon, and give its memory back."""
    with suppress(NoDaemonError), connect(socket) as connection:
        connection.stop_daemon()
        say(f"Stopped the daemon (pid {connection.daemon_pid}).")
        return
    say("No daemon is running.")
