"""The progress bars. With a slow model the first result may be hours away, so they also show the work under way."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from colibri_client.batch.ledger import Summary
from colibri_client.engine.scheduler import Job


class Progress:
    def __init__(self, bars: progress.Progress, summary: Summary) -> None:
        self._bars = bars
        self._summary = summary
        self._bar = bars.add_task("Checking", total=summary.left, detail="")
        self._started = time.monotonic()

    def checked_one(self) -> None:
        self._bars.advance(self._bar)

    def begin_answering(self) -> None:
        summary = self._summary
        self._bars.reset(self._bar, total=summary.requests, completed=summary.requests - summary.left, detail="")
        self._bars.update(self._bar, description="Answering")
        self._started = time.monotonic()

    def show(self, active: list[Job]) -> None:
        summary = self._summary
        tokens = summary.completion_tokens + sum(job.generation.report.sampled_tokens for job in active)
        detail = f"{len(active)} running, {tokens / (time.monotonic() - self._started):.1f} tokens/s"
        self._bars.update(self._bar, completed=summary.requests - summary.left, detail=detail if active else "")


@contextmanager
def showing_progress(summary: Summary, is_hidden: bool) -> Iterator[Progress]:
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        "{task.description}",
        *columns,
        "{task.fields[detail]}",
        console=Console(stderr=True),
        disable=is_hidden or not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=float("inf"),  # results come in bursts, which may be hours apart
    ) as bars:
        yield Progress(bars, summary)
