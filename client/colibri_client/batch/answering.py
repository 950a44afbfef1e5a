"""Feeding lines to the scheduler. A line that fails through no fault of its own is tried again, and not recorded."""

import time
from collections import deque
from collections.abc import Callable

from colibri_client.api.errors import api_error_for
from colibri_client.batch.input_file import Line
from colibri_client.batch.ledger import Ledger
from colibri_client.batch.tasks import Task
from colibri_client.engine.scheduler import Failure
from colibri_client.engine.throughput import ThroughputScheduler
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB
from colibrid.common.terminal import say

# Enough waiting jobs to fill a pass with the shortest prompts. Each holds its tokens, and perhaps a grammar.
MAX_WAITING_JOBS = 256
MAX_WAITING_TOKENS = MIB
RETRY_SECONDS = 1
MAX_FAULTS = 3  # of the daemon or a drive, with no line finished between them
MAX_MEMORY_WAITS = 3600


class Answering:
    """`prepare` gives None for a line that it has recorded as failed."""

    def __init__(self, scheduler: ThroughputScheduler, ledger: Ledger, prepare: Callable[[Line], Task | None]) -> None:
        self.queue = deque[Line]()
        self._scheduler = scheduler
        self._ledger = ledger
        self._prepare = prepare
        self._tasks: list[Task] = []
        self._faults = self._memory_waits = 0

    @property
    def is_done(self) -> bool:
        return not (self.queue or self._tasks)

    def step(self) -> None:
        """Run one pass, and write the results that it completes."""
        self._submit()
        self._scheduler.step()
        ended = [task for task in self._tasks if task.has_ended]
        self._tasks = [task for task in self._tasks if not task.has_ended]
        setbacks = [failure for task in ended if (failure := self._settle(task))]
        self._ledger.flush()
        if setbacks:
            self._pause(setbacks[0])

    def _submit(self) -> None:
        tokens = sum(len(job.generation.prompt) for job in self._scheduler.waiting)
        while self.queue and len(self._scheduler.waiting) < MAX_WAITING_JOBS and tokens < MAX_WAITING_TOKENS:
            if task := self._prepare(self.queue.popleft()):
                self._tasks.append(task)
                for job in task.jobs:
                    self._scheduler.submit(job)
                    tokens += len(job.generation.prompt)

    def _settle(self, task: Task) -> Failure | None:
        """Record a task's result. Or put its line at the end of the queue, and return the reason."""
        failure = task.failure
        if not failure:
            self._ledger.answer(task.line, task.response())
            for job in task.jobs:
                self._ledger.count(job.generation.report)
            self._faults = self._memory_waits = 0
            return None
        for job in task.jobs:
            self._scheduler.cancel(job)
        if self._is_temporary(task, failure):
            self.queue.append(task.line)
            return failure
        self._ledger.fail(task.line, api_error_for(failure.error, 400 if failure.cause == "request" else 500))
        return None

    def _is_temporary(self, task: Task, failure: Failure) -> bool:
        if failure.cause != "request":
            return failure.cause == "daemon" or failure.is_shared
        # It found no room for its state. If there would be room with no other client, it has only to wait.
        reports = [job.generation.report for job in task.jobs]
        tokens = max(report.prompt_tokens + report.sampled_tokens for report in reports) + KV_BLOCK
        kv = self._scheduler.limits.kv
        return isinstance(failure.error, ColibriError) and kv.sequence_bytes(tokens) <= kv.max_bytes

    def _pause(self, failure: Failure) -> None:
        reason = api_error_for(failure.error)
        if failure.cause == "request":
            self._memory_waits += 1
            if self._memory_waits == 1:
                say(f"Waiting for memory that other clients hold: {reason}")
        else:
            self._faults += 1
            if self._faults < MAX_FAULTS:
                say(f"Trying the unfinished requests again: {reason}")
        if self._faults >= MAX_FAULTS or self._memory_waits >= MAX_MEMORY_WAITS:
            raise ColibriError(f"the batch can't go on: {reason}")
        time.sleep(RETRY_SECONDS)
