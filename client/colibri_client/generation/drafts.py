"""Speculative decoding: drafting the next tokens by looking up an n-gram in the earlier text, or with an MTP head.

A draft is checked in one forward pass, and a token of it is kept only if it is the one sampled at its position. So
drafts change the speed and never the answer.
"""

from collections import deque
from statistics import median
from typing import Literal, Protocol

MAX_DRAFT_TOKENS = 15
# How many of the latest tokens must match earlier text, tried in this order.
_NGRAM_LENGTHS = (8, 4, 2)
# Stands for the MTP head as a source of drafts. The other sources are known by their n-gram's length.
_HEAD = 0
# "auto" tries few draft sizes, since each has a program to record and a cost to learn.
_AUTO_SIZES = (1, 3, 7)
# Costs are relative to a pass with no draft. Until one is measured, each drafted token is taken to add this much.
_INITIAL_COST_PER_TOKEN = 0.3
_MIN_SPEEDUP = 1.15  # that a draft must promise
_SMOOTHING = 1 / 8  # of the moving averages
# A pass with no draft is timed this often, and more often at first, while the cache warms up.
_PASSES_BETWEEN_PLAIN = 32
# At each pass, an unused size's cost moves this far back to its initial value, so one stall can't end drafting.
_COST_DECAY = 1 / 64
# The head's draft costs a layer's work, so a head that is out of use is tried only this often.
_TOKENS_BETWEEN_TRIALS = 32


class Head(Protocol):
    step_seconds: float

    def draft(self, count: int) -> list[int]: ...


class NgramLookup:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens: list[int] = []
        self._following: dict[int, int] = {}  # from an n-gram's hash to the position after it, the last time
        for token in tokens:
            self.append(token)

    def _keys(self) -> list[tuple[int, int]]:
        return [(n, hash(tuple(self._tokens[-n:]))) for n in _NGRAM_LENGTHS if n <= len(self._tokens)]

    def append(self, token: int) -> None:
        for _, key in self._keys():
            self._following[key] = len(self._tokens)
        self._tokens.append(token)

    def continuation(self, count: int) -> tuple[int, list[int]]:
        """The length of the best match, or 0, and `count` tokens from after it. One that runs out repeats itself."""
        for length, key in self._keys():
            start = self._following.get(key)
            if start is not None:
                found = self._tokens[start : start + count]
                return length, (found * count)[:count]
        return 0, []


class Drafter:
    """On "auto" it drafts as many tokens as promise the most speed, which is often none."""

    def __init__(self, prompt: list[int], setting: Literal["auto"] | int, head: Head | None = None) -> None:
        self._setting = setting
        self._lookup = NgramLookup(prompt if setting else [])
        self._head = head
        # Each look-up is scored against the token that comes, whether or not it was drafted. So learning is free.
        self._acceptance_rates = {2: 0.3, 4: 0.4, 8: 0.6, _HEAD: 0.7}
        self._costs = {size: 1 + _INITIAL_COST_PER_TOKEN * size for size in _AUTO_SIZES}  # against a pass with no draft
        self._plain_times: deque[float] = deque(maxlen=3)
        self._plain_seconds = 0.0
        self._plain_passes = 0
        self._drafted_passes = 0
        self._seen_sizes: set[int] = set()
        self._predicted: list[int] = []  # by the head, and not yet scored
        self._untried_tokens = 0

    def _score(self, source: int, is_right: bool) -> None:
        self._acceptance_rates[source] += (is_right - self._acceptance_rates[source]) * _SMOOTHING

    def append(self, token: int) -> None:
        if self._setting:
            length, draft = self._lookup.continuation(1)
            if draft:
                self._score(length, draft[0] == token)
            if self._predicted:
                is_right = self._predicted[0] == token
                self._score(_HEAD, is_right)
                self._predicted = self._predicted[1:] if is_right else []
            self._lookup.append(token)
            self._untried_tokens += 1

    def _expected_speedup(self, source: int, size: int) -> float:
        drafting_cost = size * self._head.step_seconds / self._plain_seconds if self._head and source == _HEAD else 0
        return sum(self._acceptance_rates[source] ** n for n in range(size + 1)) / (self._costs[size] + drafting_cost)

    def _choose(self, sources: list[int], room: int) -> tuple[int, int]:
        """A source and a size. A size of 0 is no draft."""
        if self._setting != "auto":
            return max(sources, key=self._acceptance_rates.__getitem__), min(self._setting, room)
        if self._drafted_passes >= min(self._plain_passes**2 // 4, _PASSES_BETWEEN_PLAIN):
            return sources[0], 0
        plans = [(source, size) for source in sources for size in self._costs if size <= room and self._plain_seconds]
        best = max(plans, key=lambda plan: self._expected_speedup(*plan), default=None)
        return best if best and self._expected_speedup(*best) >= _MIN_SPEEDUP else (sources[0], 0)

    def draft(self, room: int) -> list[int]:
        length, tokens = self._lookup.continuation(MAX_DRAFT_TOKENS)
        sources = [length] if length else []
        if self._head and self._setting and room > 0:
            sources.append(_HEAD)
        if not sources:
            return []
        source, size = self._choose(sources, room)
        is_by_head = source == _HEAD and size > 0
        if self._head and _HEAD in sources and (is_by_head or self._untried_tokens >= _TOKENS_BETWEEN_TRIALS):
            self._predicted = self._head.draft(size if is_by_head else 1)
            self._untried_tokens = 0
        return self._predicted if is_by_head else tokens[:size]

    def note_time(self, size: int, seconds: float) -> None:
        """Learn from a pass. Its time includes waiting for the disk, so drafts that multiply the reads look costly."""
        for other in self._costs.keys() - {size}:
            self._costs[other] -= max(0, self._costs[other] - 1 - _INITIAL_COST_PER_TOKEN * other) * _COST_DECAY
        if size not in self._seen_sizes:  # that pass also recorded its program
            self._seen_sizes.add(size)
        elif not size:
            self._plain_times.append(seconds)
            self._plain_seconds = min(median(self._plain_times), seconds)
            self._plain_passes = self._plain_passes + 1
            self._drafted_passes = 0
        elif size in self._costs and self._plain_seconds:
            self._drafted_passes += 1
            # Past the cost of a pass for each token, it is a stall that has nothing to do with the draft.
            cost = min(max(1, seconds / self._plain_seconds), size + 1)
            self._costs[size] += (cost - self._costs[size]) * 2 * _SMOOTHING
            for untried in self._costs.keys() - self._seen_sizes:
                self._costs[untried] = 1 + (self._costs[size] - 1) * untried / size
