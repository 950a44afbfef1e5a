"""Commands that run, watch and stop the daemon."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from colibrid import protocol
from colibrid.connection import Connection, connect
from colibrid.durations import parse_duration
from colibrid.errors import ColibriError, NoDaemonError
from colibrid.home import find_home
from colibrid.launch import ALREADY_RUNNING, start_daemon
from colibrid.machine import available_memory
from colibrid.settings import choose_budget, choose_kv_disk, parse_group, read_settings
from colibrid.sizes import SizeOrAuto, format_size, parse_size, parse_size_or_auto
from colibrid.terminal import json_option, parsed_by, print_json, say, socket_option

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
    help="Memory of NVIDIA GPUs for the hottest experts. By default 0: this has not yet run on a real GPU.",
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
@socket_option
def serve(
    ram: int | None,
    vram: SizeOrAuto | None,
    share_vram: bool | None,
    kv_disk: int | None,
    group: int | None,
    idle_timeout: float | None,
    preload: bool | None,
    detach: bool,
    socket: Path | None,
) -> None:
    """Run the daemon."""
    home = find_home(socket)
    settings = read_settings(home.config)
    budget, origin = choose_budget(ram, settings, home.config)
    if budget > (available := available_memory()[0]):
        say(f"Warning: the budget is {format_size(budget)}, but only {format_size(available)} is available.")
    if detach:
        given = {"ram": ram, "vram": vram, "kv-disk": kv_disk, "group": group}
        switches = {"preload": preload, "share-vram": share_vram}
        flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
        flags += [f"--{'' if is_on else 'no-'}{name}" for name, is_on in switches.items() if is_on is not None]
        _serve_detached(socket, flags + ([] if idle_timeout is None else [f"--idle-timeout={idle_timeout:f}"]))
    else:
        from colibrid import systemd
        from colibrid.daemon import server

        systemd.start_logging()
        idle_seconds = settings.idle_seconds if idle_timeout is None else idle_timeout
        shared = (choose_kv_disk(kv_disk, settings, home.state), settings.group_id if group is None else group)
        gpus = (
            settings.vram_wanted if vram is None else vram,
            settings.share_vram if share_vram is None else share_vram,
        )
        preload = settings.preload if preload is None else preload
        if server.serve(home, server.Options(budget, origin, *shared, idle_seconds, preload, *gpus)):
            raise click.exceptions.Exit(130)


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
    """Stop the daemon, and give its memory back."""
    with suppress(NoDaemonError), connect(socket) as connection:
        connection.stop_daemon()
        say(f"Stopped the daemon (pid {connection.daemon_pid}).")
        return
    say("No daemon is running.")
