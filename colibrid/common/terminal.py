"""What both commands share. The result goes to stdout, and everything else to stderr."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from colibrid.common import interrupts
from colibrid.common.errors import ColibriError, NodeLostError
from colibrid.common.home import require_linux
from colibrid.common.os_errors import describe

T = TypeVar("T")

socket_option = click.option(
    "--socket", type=click.Path(path_type=Path), envvar="COLIBRI_SOCKET", metavar="PATH", help="The daemon's socket."
)
cluster_option = click.option("--cluster", is_flag=True, help="Share the layers among the machines of the cluster.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def parsed_by(parse: Callable[[str], T]) -> Callable[[click.Context, click.Parameter, str | None], T | None]:
    def callback(_: click.Context, __: click.Parameter, text: str | None) -> T | None:
        try:
            return None if text is None else parse(text)
        except ColibriError as error:
            raise click.BadParameter(str(error)) from error

    return callback


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


@contextmanager
def progress_bars(is_bytes: bool = True) -> Iterator[Callable[[str, int], Callable[[int], None]]]:
    """Yields `add(title, total)`, which adds a bar and returns a function that advances it."""
    from rich import progress
    from rich.console import Console

    amount = progress.DownloadColumn(binary_units=True) if is_bytes else progress.TaskProgressColumn()
    columns = (progress.BarColumn(), amount, progress.TimeRemainingColumn())
    console = Console(stderr=True)
    is_hidden = not sys.stderr.isatty()
    with progress.Progress("{task.description}", *columns, console=console, disable=is_hidden) as bars:
        yield lambda title, total: functools.partial(bars.advance, bars.add_task(title, total=total, visible=total > 0))


@contextmanager
def progress_bar(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    with progress_bars() as add:
        yield add(title, total_bytes)


class Commands(click.Group):
    """Ends every failure with one message and its exit code."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def invoke(self, ctx: click.Context) -> Any:
        # We never call BLAS, and its threads would take time to start and then spin beside ours.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            interrupts.raise_on_ctrl_c()
            require_linux()
            if sys.stdout is None:
                raise ColibriError("standard output is closed. To discard it, use >/dev/null")
            return super().invoke(ctx)
        except (ColibriError, NodeLostError) as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click leaves quietly
        except OSError as error:
            raise click.ClickException(describe(error)) from error
        except (KeyboardInterrupt, click.Abort):
            say("")
            ctx.exit(interrupts.EXIT_CODE)
