"""Statistics of the server's recent generations, for the dashboard. None of their text is given out."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from colibri_client.engine.engine import Engine
from colibri_client.engine.generation import Generation
from colibri_client.generation.report import Report

KEPT_GENERATIONS = 8  # beside those under way


@dataclass(eq=False)
class TrackedGeneration:
    number: int
    model: str
    report: Report
    generation: Generation | None  # until it ends: it keeps its engine in memory
    first_token_seconds: float | None = None
    prompt_done: int = 0  # as it ended

    def _prompt_share(self, done: int) -> float:
        """With a part of the pass that is under way, since one pass of a streamed model can take minutes."""
        total = max(1, self.report.prompt_tokens)
        engine: Engine | None = getattr(self.generation, "engine", None)  # it has none while it waits in the queue
        tokens, share = engine.misses.routing_counts.progress() if engine else (0, 0.0)
        return (done + share * min(tokens, total - done)) / total

    def stats(self) -> dict[str, Any]:
        report = self.report
        done = self.generation.prompt_done if self.generation else self.prompt_done
        counts = ("prompt_tokens", "cached_tokens", "sampled_tokens")
        return {name: getattr(report, name) for name in counts} | {
            "number": self.number,
            "model": self.model,
            "is_running": self.generation is not None,
            "prompt_done": done,
            "prompt_share": self._prompt_share(done),
            "first_token_seconds": self.first_token_seconds,
            "tokens_per_second": report.decoded_tokens / report.decode_seconds if report.decode_seconds else None,
            "split": report.seconds_by_stage,
        }


class RecentGenerations:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._running = list[TrackedGeneration]()
        self._ended = deque[TrackedGeneration](maxlen=KEPT_GENERATIONS)
        self._ended_tokens = 0

    @property
    def tokens(self) -> int:
        """Of all answers so far."""
        return self._ended_tokens + sum(tracked.report.sampled_tokens for tracked in self._running)

    def begin(self, model: str, generation: Generation) -> TrackedGeneration:
        tracked = TrackedGeneration(next(self._numbers), model, generation.report, generation)
        self._running.append(tracked)
        return tracked

    def end(self, tracked: TrackedGeneration) -> None:
        self._running.remove(tracked)
        self._ended_tokens += tracked.report.sampled_tokens
        tracked.prompt_done = tracked.generation.prompt_done if tracked.generation else 0
        tracked.generation = None
        if tracked.report.forwards:
            self._ended.append(tracked)

    def stats(self) -> list[dict[str, Any]]:
        """The latest first."""
        return [
            tracked.stats() for tracked in sorted([*self._running, *self._ended], key=lambda tracked: -tracked.number)
        ]
