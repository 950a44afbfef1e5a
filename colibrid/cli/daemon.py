"""Commands that run, watch and stop the daemon."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from colibrid.common import saved_settings
from colibrid.common.durations import parse_duration
from colibrid.common.errors import ColibriError, NoDaemonError
from colibrid.common.home import Home, find_home
from colibrid.common.machine import available_memory
from colibrid.common.saved_settings import Flags
from colibrid.common.settings import choose_budget, choose_kv_disk, parse_group, read_settings
from colibrid.common.sizes import format_size, parse_size, parse_size_or_auto
from colibrid.common.terminal import json_option, parsed_by, print_json, say, socket_option
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection, OtherProtocolError, connect, terminate_daemon
from colibrid.ipc.launch import ALREADY_RUNNING, ON_DEMAND, start_daemon

WATCH_SECONDS = 1.0


@click.command()
@click.option(
    "--ram",
    metavar="SIZE",
    envvar="COLIBRI_RAM",
    show_envvar=True,
    callback=parsed_by(parse_size),
    help="Memory for all models and conversations, such as 8G. By default, most of what is available.",
)
@click.option(
    "--vram",
    metavar="SIZE|auto",
    envvar="COLIBRI_VRAM",
    show_envvar=True,
    callback=parsed_by(parse_size_or_auto),
    help="Memory of NVIDIA GPUs to run models in. By default 0: this has not yet run on a real GPU.",
)
@click.option(
    "--share-vram/--no-share-vram",
    default=None,
    envvar="COLIBRI_SHARE_VRAM",
    show_envvar=True,
    help="Let other users' clients map the VRAM too. They could overwrite it.",
)
@click.option(
    "--kv-disk",
    metavar="SIZE",
    envvar="COLIBRI_KV_DISK",
    show_envvar=True,
    callback=parsed_by(parse_size),
    help="Disk for saved KV state; 0 saves none. By default 16G, or a tenth of a smaller drive.",
)
@click.option(
    "--group",
    envvar="COLIBRI_GROUP",
    show_envvar=True,
    callback=parsed_by(parse_group),
    help="Let this group's members use the daemon too.",
)
@click.option(
    "--idle-timeout",
    metavar="TIME",
    envvar="COLIBRI_IDLE_TIMEOUT",
    show_envvar=True,
    callback=parsed_by(parse_duration),
    help="Give a model's memory back after this long without use, such as 30m. By default, never.",
)
@click.option(
    "--preload/--no-preload",
    default=None,
    envvar="COLIBRI_PRELOAD",
    show_envvar=True,
    help="Load the model that was last used before a client asks. On by default.",
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once ready.")
@click.option(ON_DEMAND, is_flag=True, hidden=True)
@socket_option
def serve(detach: bool, on_demand: bool, socket: Path | None, **options: Any) -> None:
    """Run the daemon. After one that died, settings that are not given are as that one had them."""
    given = Flags(**options)
    if detach:
        _serve_detached(socket, given.arguments())
        return

    from colibrid.common import systemd

    systemd.start_logging()
    home = find_home(socket)
    inherited = Flags()
    # A unit gives its settings anew at each start, and one that was taken out of it must not linger.
    if not systemd.is_service() and (last := saved_settings.restore(home)):
        inherited = last.flags.without(given)
        for name, value in last.variables().items():
            os.environ.setdefault(name, value)
        home = find_home(socket)
    try:
        is_interrupted = _serve_here(home, given, inherited, on_demand)
    except ColibriError as error:
        if not inherited.arguments() or ALREADY_RUNNING in str(error):
            raise
        kept = " ".join(inherited.arguments())
        raise ColibriError(f"{error}. It kept {kept} from the last daemon: `colibrid stop` forgets them") from error
    if is_interrupted:
        raise click.exceptions.Exit(130)


def _serve_here(home: Home, given: Flags, inherited: Flags, on_demand: bool) -> bool:
    from colibrid.server import lifecycle

    flags = Flags(**inherited.values() | given.values())
    settings = read_settings(home.config)
    budget, origin = choose_budget(flags.ram, settings, home.config)
    available = available_memory()[0]
    if budget > available:
        say(f"Warning: the budget is {format_size(budget)}, but only {format_size(available)} is available.")
    # A command that starts the daemon may be about another model than the last, or about none.
    preloads_by_default = settings.preload and not on_demand
    options = lifecycle.Options(
        budget_bytes=budget,
        budget_origin=origin,
        kv_disk_bytes=choose_kv_disk(flags.kv_disk, settings, home.state),
        group=settings.group_id if flags.group is None else flags.group,
        idle_seconds=settings.idle_seconds if flags.idle_timeout is None else flags.idle_timeout,
        preload=preloads_by_default if flags.preload is None else flags.preload,
        vram=settings.vram_wanted if flags.vram is None else flags.vram,
        shares_vram=settings.share_vram if flags.share_vram is None else flags.share_vram,
        flags=flags,
        inherited_flags=inherited,
    )
    return lifecycle.serve(home, options)


def _serve_detached(socket: Path | None, flags: list[str]) -> None:
    connection, is_ours = start_daemon(socket, flags)
    with connection:
        if not is_ours:
            raise ColibriError(f"{ALREADY_RUNNING} (pid {connection.daemon_pid}). `colibrid stop` ends it")
        status = connection.ask(protocol.GetStatus(), protocol.Status)
    say(f"Started the daemon (pid {status.pid}) with a budget of {format_size(status.ram.budget_bytes)}.")
    if status.vram.gpus:
        say(f"It has {format_size(status.vram.budget_bytes)} of VRAM, on {' and '.join(status.vram.gpus)}.")
    elif status.vram.problem:
        say(f"It has no VRAM, since {status.vram.problem}.")


def _reports(connection: Connection) -> Iterator[protocol.Status]:
    while True:
        yield connection.ask(protocol.GetStatus(), protocol.Status)
        time.sleep(WATCH_SECONDS)


@click.command()
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@json_option
@socket_option
def status(watch: bool, as_json: bool, socket: Path | None) -> None:
    """Show what is in memory, and who is using it."""
    with connect(socket) as connection:
        reports = itertools.islice(_reports(connection), None if watch else 1)
        if as_json:
            for report in reports:
                print_json(protocol.plain(report))
        else:
            from colibrid.cli.views import show_status, watch_status

            if watch:
                watch_status(reports)
            else:
                show_status(next(reports))


@click.command()
@socket_option
def stop(socket: Path | None) -> None:
    """Stop the daemon, give its memory back, and forget the settings that it was started with."""
    home = find_home(socket)
    try:
        with connect(socket) as connection:
            connection.stop_daemon()
        say(f"Stopped the daemon (pid {connection.daemon_pid}).")
    except OtherProtocolError as error:
        say(f"Stopped the daemon (pid {terminate_daemon(error.path)}), which was of another version.")
        saved_settings.forget_if_dead(home._replace(socket=error.path))
    except NoDaemonError:
        was_remembered = saved_settings.forget_if_dead(home)
        say("No daemon is running." + (" The last one's settings are forgotten." if was_remembered else ""))
