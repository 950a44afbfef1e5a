"""The server's latest answers as figures, for the dashboard. None of their text is given out."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from colibri_client.engine.answer import Answer
from colibri_client.generation.report import Report

KEPT_ANSWERS = 8  # beside those under way


@dataclass(eq=False)
class TrackedAnswer:
    number: int
    model: str
    report: Report
    answer: Answer | None  # until it ends: it keeps its engine in memory
    first_token_seconds: float | None = None
    prompt_done: int = 0  # as it ended

    def figures(self) -> dict[str, Any]:
        report = self.report
        counts = ("prompt_tokens", "cached_tokens", "sampled_tokens")
        return {name: getattr(report, name) for name in counts} | {
            "number": self.number,
            "model": self.model,
            "is_running": self.answer is not None,
            "prompt_done": self.answer.prompt_done if self.answer else self.prompt_done,
            "first_token_seconds": self.first_token_seconds,
            "tokens_per_second": report.decoded_tokens / report.decode_seconds if report.decode_seconds else None,
            "split": report.split,
        }


class LatestAnswers:
    def __init__(self) -> None:
        self._numbers, self._running, self._ended = (
            itertools.count(1),
            list[TrackedAnswer](),
            deque[TrackedAnswer](maxlen=KEPT_ANSWERS),
        )
        self._ended_tokens = 0

    @property
    def tokens(self) -> int:
        """Of all answers so far."""
        return self._ended_tokens + sum(tracked.report.sampled_tokens for tracked in self._running)

    def begin(self, model: str, answer: Answer) -> TrackedAnswer:
        self._running.append(tracked := TrackedAnswer(next(self._numbers), model, answer.report, answer))
        return tracked

    def end(self, tracked: TrackedAnswer) -> None:
        self._running.remove(tracked)
        self._ended_tokens += tracked.report.sampled_tokens
        tracked.prompt_done, tracked.answer = tracked.answer.prompt_done if tracked.answer else 0, None
        if tracked.report.forwards:
            self._ended.append(tracked)

    def figures(self) -> list[dict[str, Any]]:
        """The latest first."""
        return [
            tracked.figures() for tracked in sorted([*self._running, *self._ended], key=lambda tracked: -tracked.number)
        ]
