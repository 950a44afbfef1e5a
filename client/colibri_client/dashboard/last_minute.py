"""Tokens and reads over the last minute. The server keeps them, since a hidden page asks for nothing."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

SPAN_SECONDS = 60


class Sample(NamedTuple):
    at: float  # in seconds
    tokens: int
    bytes_read: int | None  # None while the daemon is away


class LastMinute:
    def __init__(self) -> None:
        self._samples = deque[Sample]()

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        while sample.at - self._samples[0].at > SPAN_SECONDS:
            self._samples.popleft()

    def rates(self) -> list[tuple[float, float, int]]:
        """Seconds before the latest sample, tokens a second, and bytes a second. The oldest first."""
        rates = []
        for before, after in pairwise(self._samples):
            seconds = after.at - before.at
            read = 0
            if before.bytes_read is not None and after.bytes_read is not None:
                read = max(0, after.bytes_read - before.bytes_read)  # the count falls when a model is unloaded
            age = self._samples[-1].at - after.at
            rates.append((round(age, 1), round((after.tokens - before.tokens) / seconds, 2), round(read / seconds)))
        return rates
