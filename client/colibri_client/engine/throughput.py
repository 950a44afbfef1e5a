"""Scheduling for work that nobody is watching. A pass reads each expert once, so the aim is few and full passes.

The base scheduler keeps passes short for the sake of latency, and admits whatever fits for the moment. This one fills
each pass with prompts, and admits a job only if there should be room for its answer too.
"""

import math
from concurrent.futures import wait

from colibri_client.engine.memory_plan import KVPlan, MemoryLimits
from colibri_client.engine.scheduler import Job, LoadedModel, Scheduler
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.sequence import common_length
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.common.errors import ColibriError

# Answers are expected to be as long as a moving average of the finished ones, which starts here.
FIRST_ANSWER_TOKENS = 256
_SMOOTHING = 1 / 16


def _length(job: Job) -> int:
    return len(job.generation.prompt) + job.generation.report.sampled_tokens


def _with_shorter_draft(chunk: Chunk, most: int) -> Chunk:
    if chunk.drafted <= most:
        return chunk
    return Chunk(chunk.sequence, chunk.tokens[: 1 + most], 1 + most, most)


class ThroughputScheduler(Scheduler):
    """Jobs begin in the order in which they were submitted, unless one waits for a prefix that it shares."""

    def __init__(self, model: LoadedModel, parallel: int | None = None) -> None:
        super().__init__(model)
        self.passes = 0
        self.most_at_once = 0  # jobs in one pass
        self._parallel = parallel
        self._answer_tokens = float(FIRST_ANSWER_TOKENS)
        self._measure()

    def _measure(self) -> None:
        self.limits = MemoryLimits(self._model.engine)
        self.max_active = min(self.limits.max_outputs, self._parallel or self.limits.max_outputs)

    def _expected_length(self, job: Job) -> int:
        answer = max(math.ceil(self._answer_tokens), job.generation.report.sampled_tokens + KV_BLOCK)
        return len(job.generation.prompt) + min(answer, job.max_tokens or answer) - 1  # the last isn't computed

    def _admit(self) -> None:
        if self.waiting and not self.active:  # one job needs no plan
            self.waiting[0].is_blocked = False
            self._begin(self.waiting[0])
        if self.limits.engine is not self._model.engine:  # a new daemon may have another budget
            self._measure()
        if not self.active:
            return
        plan = KVPlan(self.limits, [self._expected_length(job) for job in self.active])
        # Prompts beyond the next pass would only hold memory, and might miss a prefix that this pass computes.
        prompt_room = self._model.prefill_chunk - sum(job.generation.prompt_left for job in self.active)
        for job in self.waiting:
            if prompt_room <= 0 or len(self.active) >= self.max_active or job.is_blocked:
                break
            length = self._expected_length(job)
            shared = common_length(job.generation.keys, self.active[-1].generation.keys)
            if not plan.has_room(length, shared):
                break
            self._begin(job)
            if self.active[-1] is job:
                plan.add(length, min(shared, job.generation.report.cached_tokens))
                prompt_room -= job.generation.prompt_left
            elif job.is_blocked:
                break

    def _choose_chunks(self) -> dict[Job, Chunk]:
        """When answers outgrow the plan, the latest jobs are paused at once, so that the others keep sharing passes."""
        while len(self.active) > 1 and KVPlan(self.limits, list(map(_length, self.active))).is_exceeded:
            self._preempt(self.active[-1])
        while self.active:
            try:
                return self._fill_pass()
            except ColibriError as error:  # another client has taken the memory that we had planned on
                if len(self.active) > 1:
                    self._preempt(self.active[-1])
                else:
                    self._fail(self.active, error, "request")
        return {}

    def _fill_pass(self) -> dict[Job, Chunk]:
        """Prompts are computed one after another, so that each starts to decode, and can be shared, sooner."""
        chunks: dict[Job, Chunk] = {}
        prompt_room = self._model.prefill_chunk
        draft_room = max(0, self.limits.max_outputs - len(self.active))
        for job in self.active:
            generation = job.generation
            if not generation.is_ready or (not generation.prompt_left and len(chunks) >= self._share(len(self.active))):
                continue
            if not generation.prompt_left:
                chunks[job] = _with_shorter_draft(generation.next_chunk(0, is_alone=len(self.active) == 1), draft_room)
                draft_room -= chunks[job].drafted
            elif prompt_room > 0:
                chunks[job] = generation.next_chunk(prompt_room)
                prompt_room -= len(chunks[job].tokens)
        return chunks

    def _compute(self, chunks: dict[Job, Chunk]) -> None:
        super()._compute(chunks)
        self.passes += 1
        self.most_at_once = max(self.most_at_once, len(chunks))
        wait([job.sampling for job in chunks if job.sampling])  # or a job with a slow grammar would miss the next pass
        self._collect()

    def _end(self, job: Job) -> None:
        report = job.generation.report
        if report.finish_reason:
            self._answer_tokens += (report.sampled_tokens - self._answer_tokens) * _SMOOTHING
        super()._end(job)
