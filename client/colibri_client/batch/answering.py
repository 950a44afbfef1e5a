"""What generating and embedding share. A line that fails through no fault of its own is tried again, not recorded."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Generic, TypeVar

from colibri_client.api.errors import ApiError, api_error_for
from colibri_client.batch.input_file import InputChangedError, InputFile, Line, Request
from colibri_client.batch.ledger import Ledger
from colibri_client.batch.model_names import ModelNames
from colibri_client.batch.resuming import EarlierResults
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Job
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import say

T = TypeVar("T")
B = TypeVar("B")

RETRY_SECONDS = 1
MAX_FAULTS = 3  # of the daemon or a drive, with no line answered between them
MAX_MEMORY_WAITS = 3600


class Answering(ABC, Generic[T]):
    """A `T` is a line that is ready for the engine."""

    def __init__(self, runner: Runner, requests: InputFile, ledger: Ledger) -> None:
        self.queue = deque[Line]()
        self._runner = runner
        self._requests = requests
        self._ledger = ledger
        self._names = ModelNames(runner)
        self._faults = self._memory_waits = 0
        self._answered = 0  # as of the latest pause

    @abstractmethod
    def _make(self, line: Line, request: Request) -> T: ...

    @abstractmethod
    def step(self) -> None:
        """Take lines from the queue, compute for a while, and write the results that are complete."""

    def sort_key(self, prepared: T) -> bytes:
        return b""

    @property
    def active(self) -> list[Job]:
        """The generations that go on at the next step."""
        return []

    def close(self) -> None:
        self.queue.clear()

    def prepare(self, line: Line, earlier: EarlierResults | None = None) -> T | None:
        """None if the line is bad, and then its failure has been recorded."""
        try:
            return self._make(line, self._requests.read(line))
        except (InputChangedError, OSError):
            raise
        except Exception as error:  # whatever it is, this line fails alone
            self._ledger.fail(line, api_error_for(error), earlier)
            return None

    def _pause(self, error: Exception, is_for_memory: bool = False) -> None:
        """Wait before lines are tried again, or give up."""
        if self._ledger.summary.answered > self._answered:
            self._answered = self._ledger.summary.answered
            self._faults = self._memory_waits = 0
        reason = api_error_for(error)
        if is_for_memory:
            self._memory_waits += 1
        else:
            self._faults += 1
        if self._faults >= MAX_FAULTS or self._memory_waits >= MAX_MEMORY_WAITS:
            raise ColibriError(f"the batch can't go on: {reason}")
        if not is_for_memory:
            say(f"Trying the unfinished requests again: {reason}")
        elif self._memory_waits == 1:
            say(f"Waiting for memory that other clients hold: {reason}")
        time.sleep(RETRY_SECONDS)

    def _body_kind(self, url: str, kinds: Mapping[str, type[B]]) -> type[B]:
        if url not in kinds:
            offered = f"{self._runner.name} answers {', '.join(kinds)}"
            raise ApiError(404, f"its url is {url!r:.100}, and {offered}", "invalid_url")
        return kinds[url]
