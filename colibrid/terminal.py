"""What both commands share. The result goes to stdout, and everything else to stderr."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec

from colibrid.errors import ColibriError, describe
from colibrid.home import require_linux

socket_option = click.option(
    "--socket", type=click.Path(path_type=Path), envvar="COLIBRI_SOCKET", metavar="PATH", help="The daemon's socket."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


@contextmanager
def progress_bar(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn())
    with progress.Progress(title, *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda nbytes: bar.advance(task, nbytes)


class Commands(click.Group):
    """Ends every failure with one message and its exit code."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def invoke(self, ctx: click.Context) -> Any:
        # We never call BLAS, and its threads would take time to start and then spin beside ours.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            require_linux()
            if sys.stdout is None:
                raise ColibriError("standard output is closed. To discard it, use >/dev/null")
            return super().invoke(ctx)
        except ColibriError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click leaves quietly
        except OSError as error:
            raise click.ClickException(describe(error)) from error
        except (KeyboardInterrupt, click.Abort):
            say("")
            ctx.exit(130)
