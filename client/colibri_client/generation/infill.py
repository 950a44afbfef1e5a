"""What editors ask of a completion, through llama-server's /infill: only what the model is sure of, and in time."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Annotated

from msgspec import Meta, Struct

MAX_CANDIDATES = 256  # each is compared with every other
_END_WEIGHT = 3  # for each candidate: the less sure the model is of the text, the sooner an end wins
_LEAST_PROBABILITY = 0.2


class InfillSampler(Struct, frozen=True):
    """It chooses among the candidates that these two leave."""

    top_k: Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)] = 40
    top_p: Annotated[float, Meta(ge=0, le=1)] = 0.95


class LineLimits(Struct, frozen=True):
    """Neither ends the first line. 0 is no limit."""

    indent: Annotated[int, Meta(ge=0)] = 0  # a line that is indented less ends the text
    seconds: Annotated[float, Meta(ge=0)] = 0  # from the first token. The line that is then being written is the last


def sure_tokens(
    candidates: Mapping[int, float], ends: Collection[int], spell: Callable[[int], bytes]
) -> dict[int, float]:
    """The weights of the candidates that are worth suggesting, from their probabilities, which add up to 1."""
    endings = {token: weight for token, weight in candidates.items() if token in ends}
    ending_weight = sum(endings.values())
    if _END_WEIGHT * len(candidates) * ending_weight > 1 - ending_weight:
        return endings
    # Tokens such as "ret" and "return" say the same, so the likelier one gets the weight of both.
    merged: dict[int, float] = {}
    texts = {token: spell(token) for token in candidates if token not in ends}
    for token in sorted(texts, key=candidates.__getitem__, reverse=True):
        alike = (each for each in merged if all(a == b for a, b in zip(texts[each], texts[token], strict=False)))
        kept = next(alike, token)
        merged[kept] = merged.get(kept, 0) + candidates[token]
    likely = {token: weight for token, weight in merged.items() if weight >= _LEAST_PROBABILITY}
    if not likely:
        return {min(ends): 1.0}
    least = (sum(likely.values()) + ending_weight) / (len(likely) + 1)
    return {token: weight for token, weight in likely.items() if weight >= least} | endings


class LineLimiter:
    def __init__(self, limits: LineLimits) -> None:
        self.is_reached = False
        self._limits = limits
        self._started: float | None = None
        self._indent: int | None = None  # of a later line that has had only white space so far

    def feed(self, text: str) -> str:
        """The part of it that is within the limits."""
        self._started = self._started or time.monotonic()
        for position, character in enumerate(text):
            if character == "\n":
                self._indent = 0
                self.is_reached = 0 < self._limits.seconds < time.monotonic() - self._started
            elif self._indent is not None and character in " \t\r":
                self._indent += 1
            elif self._indent is not None:
                self.is_reached = self._indent < self._limits.indent
                self._indent = None
            if self.is_reached:
                return text[:position]
        return text
