"""Recording each line's result, and counting them."""

import time

import msgspec

from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Json
from colibri_client.batch import results
from colibri_client.batch.input_file import Line
from colibri_client.batch.output_file import Output
from colibri_client.batch.resuming import EarlierResults
from colibri_client.generation.report import Report
from colibrid.common.sizes import format_size
from colibrid.common.terminal import say

SHOWN_FAILURES = 10
MAX_UNWRITTEN_FAILURES = 4096


class Summary(msgspec.Struct):
    """What `batch --json` prints. The tokens and all that follows them are of this run alone."""

    requests: int
    answered: int = 0
    resumed: int = 0  # of those, the ones that an earlier run answered
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    forwards: int = 0
    most_at_once: int = 0
    bytes_read: int = 0
    seconds: float = 0.0

    @property
    def left(self) -> int:
        return self.requests - self.answered - self.failed

    def describe(self) -> str:
        counts = {"by an earlier run": self.resumed, "failed": self.failed, "left": self.left}
        others = "".join(f", {count} {what}" for what, count in counts.items() if count)
        outcome = f"{self.answered} of {self.requests} requests answered{others}."
        if not self.forwards:
            return outcome
        tokens = f"{self.prompt_tokens} prompt tokens"
        if self.completion_tokens:
            tokens += f" ({self.cached_tokens} cached) and {self.completion_tokens} answer tokens"
        cost = f"in {self.seconds:.1f} s, up to {self.most_at_once} at once. {format_size(self.bytes_read)} read."
        return f"{outcome}\n{tokens} {cost}"


class Ledger:
    """Results wait for `flush`, so that those of one pass share one write to the drive."""

    def __init__(self, output: Output, settings: str, summary: Summary) -> None:
        self.summary = summary
        self._output = output
        self._settings = settings
        self._answers: list[bytes] = []
        self._failures: list[bytes] = []
        self._shown_failures = 0
        self._started = time.monotonic()

    def answer(self, line: Line, body: Json) -> None:
        self._answers.append(results.encode_answer(self._settings, line, body))

    def fail(self, line: Line, error: ApiError, earlier: EarlierResults | None = None) -> None:
        self._shown_failures += 1
        if self._shown_failures <= SHOWN_FAILURES:
            message = "".join(each if each.isprintable() else " " for each in str(error))  # it may quote the line
            say(f"Line {line.number} failed: {message}")
        elif self._shown_failures == SHOWN_FAILURES + 1:
            say(f"More lines failed. {self._output.name} has their errors.")
        failure = results.encode_failure(self._settings, line, error)
        if earlier and earlier.keep(failure):
            self.summary.failed += 1
        else:
            self._failures.append(failure)
        if len(self._failures) >= MAX_UNWRITTEN_FAILURES:
            self.flush()

    def count(self, report: Report) -> None:
        self.summary.prompt_tokens += report.prompt_tokens
        self.summary.cached_tokens += report.cached_tokens
        self.summary.completion_tokens += report.sampled_tokens
        self.summary.bytes_read += report.bytes_read

    def flush(self) -> None:
        if self._answers or self._failures:
            self._output.write(b"".join(self._answers + self._failures))
        self.summary.answered += len(self._answers)
        self.summary.failed += len(self._failures)
        self.summary.seconds = time.monotonic() - self._started
        self._answers.clear()
        self._failures.clear()
