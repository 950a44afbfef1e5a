"""Loading the model that a command names, after downloading it if the user agrees."""

import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_client.distributed import runner_class
from colibri_client.engine.limits import MAX_THREADS
from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.hub_ids import hub_id, names_gguf
from colibrid.common.sizes import format_size
from colibrid.ipc.launch import own_command

if TYPE_CHECKING:
    from colibri_client.engine.runner import Runner

threads_option = click.option(
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    envvar="COLIBRI_THREADS",
    show_envvar=True,
    help="[default: the physical cores]",
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Download a missing model without asking.")


def _pull(repository: str, socket: Path | None, yes: bool) -> None:
    if not yes:
        from colibrid.hub.checkpoint import Repository
        from colibrid.hub.gguf import GgufRepository

        size = (GgufRepository(repository) if names_gguf(repository) else Repository(repository)).download_bytes
        cost = f"is a download of {format_size(size)}" if size else "can be converted from the Hugging Face cache"
        question = f"{repository} is not here yet, and {cost}"
        if sys.stdin.closed or not sys.stdin.isatty():
            raise ColibriError(f"{question}. Add --yes to pull it")
        if not click.confirm(f"{question}. Pull it?", default=True, err=True):
            raise click.exceptions.Exit(1)
    command = own_command("pull", repository, *(["--socket", str(socket)] if socket else []))
    if code := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=False).returncode:
        raise click.exceptions.Exit(code if code > 0 else 1)  # it has said why


def open_model(
    model: str | None,
    socket: Path | None,
    yes: bool,
    context: int | None,
    threads: int | None,
    prefill_chunk: int | None,
    cluster: bool = False,
) -> "Runner":
    runner = runner_class(cluster)
    try:
        return runner(model, socket, context, threads, prefill_chunk)
    except UnknownModelError:
        if model is None or not (repository := hub_id(model)):
            raise
    _pull(repository, socket, yes)
    return runner(model, socket, context, threads, prefill_chunk)
