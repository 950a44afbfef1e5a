"""Answering lines that ask for text, by keeping the throughput scheduler supplied with jobs."""

from colibri_client.api.endpoints import GENERATING
from colibri_client.api.errors import api_error_for
from colibri_client.api.generation_request import Defaults
from colibri_client.api.shared_fields import parse_request
from colibri_client.batch.answering import Answering
from colibri_client.batch.input_file import InputFile, Line, Request
from colibri_client.batch.ledger import Ledger
from colibri_client.batch.tasks import Task
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import Failure, Job
from colibri_client.engine.throughput import ThroughputScheduler
from colibri_client.images.prompts import Prompt
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError, TowerError

# Enough waiting jobs to fill a pass with the shortest prompts. Each holds its tokens, and perhaps a grammar.
MAX_WAITING_JOBS = 256
MAX_WAITING_TOKENS = 1 << 20
IMAGE_BYTES_PER_TOKEN = 256  # A job holds its images' files too, and these count as tokens.


def _held_tokens(job: Job) -> int:
    prompt = job.generation.prompt
    image_bytes = sum(len(each.image.data) for each in prompt.images) if isinstance(prompt, Prompt) else 0
    return len(prompt) + image_bytes // IMAGE_BYTES_PER_TOKEN


class Generating(Answering[Task]):
    def __init__(
        self, runner: Runner, requests: InputFile, ledger: Ledger, defaults: Defaults, parallel: int | None
    ) -> None:
        super().__init__(runner, requests, ledger)
        self._defaults = defaults
        self._scheduler = ThroughputScheduler(runner, parallel)
        self._tasks: list[Task] = []

    def _make(self, line: Line, request: Request) -> Task:
        body = parse_request(bytes(request.body), self._body_kind(request.url, GENERATING))
        self._names.check(body.model)
        return Task(line, body, self._runner, self._defaults)

    def sort_key(self, prepared: Task) -> bytes:
        return prepared.prefix_key

    @property
    def active(self) -> list[Job]:
        return self._scheduler.active

    def close(self) -> None:
        super().close()
        self._scheduler.close()

    def step(self) -> None:
        """Run one pass, and write the results that it completes."""
        self._submit()
        self._scheduler.step()
        self._ledger.summary.forwards = self._scheduler.passes
        self._ledger.summary.most_at_once = self._scheduler.most_at_once
        ended = [task for task in self._tasks if task.has_ended]
        self._tasks = [task for task in self._tasks if not task.has_ended]
        setbacks = [failure for task in ended if (failure := self._settle(task))]
        self._ledger.flush()
        if setbacks:
            self._pause(setbacks[0].error, is_for_memory=setbacks[0].cause == "request")

    def _submit(self) -> None:
        tokens = sum(map(_held_tokens, self._scheduler.waiting))
        while self.queue and len(self._scheduler.waiting) < MAX_WAITING_JOBS and tokens < MAX_WAITING_TOKENS:
            if task := self.prepare(self.queue.popleft()):
                self._tasks.append(task)
                for job in task.jobs:
                    self._scheduler.submit(job)
                    tokens += _held_tokens(job)

    def _settle(self, task: Task) -> Failure | None:
        """Record a task's result. Or put its line at the end of the queue, and return the reason."""
        failure = task.failure
        if not failure:
            self._answer(task)
            return None
        for job in task.jobs:
            self._scheduler.cancel(job)
        if self._is_temporary(task, failure):
            self.queue.append(task.line)
            return failure
        self._ledger.fail(task.line, api_error_for(failure.error, 400 if failure.cause == "request" else 500))
        return None

    def _answer(self, task: Task) -> None:
        for job in task.jobs:
            self._ledger.count(job.generation.report)
        try:
            self._ledger.answer(task.line, task.response())
        except Exception as error:  # or this line would end every later run too
            self._ledger.fail(task.line, api_error_for(error, 500))

    def _is_temporary(self, task: Task, failure: Failure) -> bool:
        if failure.cause != "request":
            return failure.cause == "daemon" or failure.is_shared
        if isinstance(failure.error, TowerError):
            return False
        # It found no room for its state. If there would be room with no other client, it has only to wait.
        reports = [job.generation.report for job in task.jobs]
        tokens = max(report.prompt_tokens + report.sampled_tokens for report in reports) + KV_BLOCK
        kv = self._scheduler.limits.kv
        return isinstance(failure.error, ColibriError) and kv.sequence_bytes(tokens) <= kv.max_bytes
