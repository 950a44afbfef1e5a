"""Drafts: guessing the next tokens from what followed the same ones earlier in the text.

A draft is checked in one forward pass, and a token of it is kept only if it is the one sampled at its position. So
drafts change the speed and never the answer.
"""

from typing import Literal

MAX_DRAFT_TOKENS = 15
# How many of the latest tokens must match, tried in this order.
_MATCH_LENGTHS = (8, 4, 2)
# Few sizes, since each has a program to record and a cost to learn.
_AUTO_SIZES = (1, 3, 7)
# Until it is measured, each drafted token is taken to add this much of a plain pass: it brings its own experts.
_FIRST_COST = 0.3
_LEAST_GAIN = 1.15
_STEP = 1 / 8


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens: list[int] = []
        self._following: dict[int, int] = {}  # from a stretch's hash to the position after it, the last time
        for token in tokens:
            self.append(token)

    def _keys(self) -> list[tuple[int, int]]:
        return [(n, hash(tuple(self._tokens[-n:]))) for n in _MATCH_LENGTHS if n <= len(self._tokens)]

    def append(self, token: int) -> None:
        for _, key in self._keys():
            self._following[key] = len(self._tokens)
        self._tokens.append(token)

    def continuation(self, count: int) -> tuple[int, list[int]]:
        """The length of the best match, or 0, and `count` tokens from after it. One that runs out repeats itself."""
        for length, key in self._keys():
            if (start := self._following.get(key)) is not None:
                found = self._tokens[start : start + count]
                return length, (found * count)[:count]
        return 0, []


class Drafter:
    """On "auto" it drafts as many tokens as promise the most speed, which is often none."""

    def __init__(self, prompt: list[int], setting: Literal["auto"] | int) -> None:
        self._setting, self._lookup = setting, Lookup(prompt if setting else [])
        # Each guess is scored against the token that comes, whether or not it was drafted. So learning is free.
        self._accuracies = {2: 0.3, 4: 0.4, 8: 0.6}  # by the length of the match
        self._costs = {size: 1 + _FIRST_COST * size for size in _AUTO_SIZES}  # against a pass with no draft
        self._plain_seconds = 0.0
        self._seen_sizes: set[int] = set()

    def append(self, token: int) -> None:
        if self._setting:
            length, guess = self._lookup.continuation(1)
            if guess:
                self._accuracies[length] += ((guess[0] == token) - self._accuracies[length]) * _STEP
            self._lookup.append(token)

    def draft(self, room: int) -> list[int]:
        length, tokens = self._lookup.continuation(MAX_DRAFT_TOKENS)
        if self._setting != "auto":
            return tokens[: min(self._setting, room)]
        if not length or not self._plain_seconds:
            return []
        accuracy = self._accuracies[length]
        gains = {
            size: sum(accuracy**n for n in range(size + 1)) / cost for size, cost in self._costs.items() if size <= room
        }
        size = max(gains, key=gains.__getitem__, default=0)
        return tokens[:size] if size and gains[size] >= _LEAST_GAIN else []

    def note_time(self, size: int, seconds: float) -> None:
        """Time includes waiting for the disk, so where drafts multiply the reads they are seen to be dear."""
        if size not in self._seen_sizes:  # that pass also recorded its program
            self._seen_sizes.add(size)
        elif not size:
            self._plain_seconds += (seconds - self._plain_seconds) * (_STEP if self._plain_seconds else 1)
        elif size in self._costs and self._plain_seconds:
            self._costs[size] += (max(1, seconds / self._plain_seconds) - self._costs[size]) * 2 * _STEP
            for untried in self._costs.keys() - self._seen_sizes:
                self._costs[untried] = 1 + (self._costs[size] - 1) * untried / size
