"""Choosing the next token. It depends on the logits, the request and the tokens so far, and on nothing else."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from colibri_client.chat.infill import end_tokens
from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.constraint import Constraint
from colibri_client.generation.infill import InfillSampler, sure_tokens
from colibri_client.generation.options import Options
from colibri_client.generation.report import Logprobs
from colibrid.common.errors import ColibriError

_LOWEST = np.finfo(np.float32).min  # a token that is ruled out lies below it
_LEAST_GROUPS = 1024
_TOKENS_PER_BIN = 64
_NEGLIGIBLE_SCORE = -40.0  # tokens with lower ones share the last bin


def _uniform(seed: int, position: int) -> float:
    return (xxhash.xxh3_64_intdigest(b"%d %d" % (seed, position)) >> 11) / (1 << 53)


def _candidates(logits: NDArray[np.float32], top_k: int) -> NDArray[np.intp]:
    """A few more tokens than the best `top_k`, found in two quick passes.

    The logits are dealt into groups. If k groups each have one that reaches some floor, so do all of the best k.
    """
    floor = _LOWEST
    groups = max(_LEAST_GROUPS, 4 * top_k)
    if top_k and len(logits) >= 2 * groups:
        maxima = logits[: len(logits) - len(logits) % groups].reshape(-1, groups).max(axis=0)
        maxima.partition(-top_k)
        floor = max(maxima[-top_k], _LOWEST)
    return (logits >= floor).nonzero()[0]


def _best(logits: NDArray[np.float32], top_k: int) -> NDArray[np.intp]:
    """The best tokens, in the order of their ids. Of equals, the lowest ids are kept."""
    tokens = _candidates(logits, top_k)
    if not 0 < top_k < len(tokens):
        return tokens
    values = logits[tokens]
    floor = np.partition(values, -top_k)[-top_k]
    is_kept = values > floor
    is_kept[(values == floor).nonzero()[0][: top_k - np.count_nonzero(is_kept)]] = True
    return tokens.compress(is_kept)


def _ranked(logits: NDArray[np.float32], tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    """Best first, and of equals the lowest id."""
    return tokens[np.argsort(-logits[tokens], kind="stable")]


class _RunningTotals:
    """Of the tokens' weights, best first. A histogram tells where a total lies, so only that one bin is sorted."""

    def __init__(self, logits: NDArray[np.float32], temperature: float) -> None:
        self._logits = logits
        with np.errstate(over="ignore"):
            scores = (logits.astype(np.float64) - logits.max()) / temperature
        self.weights = np.exp(scores)
        lowest = min(max(scores.min(), _NEGLIGIBLE_SCORE), -1e-9)
        self._bins = (np.maximum(scores, lowest) * (len(logits) // _TOKENS_PER_BIN / lowest)).astype(np.intp)
        self._totals = np.bincount(self._bins, self.weights).cumsum()
        self.total = float(self._totals[-1])

    def find(self, total: float, side: Literal["left", "right"]) -> tuple[int, float]:
        """The index of the logit at which the running total reaches `total`, and the running total there."""
        found = min(int(self._totals.searchsorted(total, side)), len(self._totals) - 1)
        members = _ranked(self._logits, np.flatnonzero(self._bins == found))
        totals = self.weights[members].cumsum() + (self._totals[found - 1] if found else 0)
        place = min(int(totals.searchsorted(total, side)), len(members) - 1)
        return int(members[place]), float(totals[place])


def sample(logits: NDArray[np.float32], options: Options, position: int) -> int:
    """Temperature, then top-k, top-p and min-p: the order that transformers uses."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ColibriError("the model computed logits that aren't numbers: its weights may be damaged")
    if options.temperature == 0:
        return best
    tokens = _best(logits, options.top_k)
    totals = _RunningTotals(logits[tokens], options.temperature)
    _, kept = totals.find(options.top_p * totals.total, "left")
    if options.min_p:
        kept = min(kept, totals.weights[totals.weights >= options.min_p].sum())
    drawn, _ = totals.find(_uniform(options.seed, position) * kept, "right")
    return int(tokens[drawn])


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    logprobs = log_softmax(logits)
    best = _ranked(logits, _best(logits, count)).tolist() if count else []
    return Logprobs(token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best])


class Sampler:
    """Before `sample`: the repetition penalty, then the bias and the other penalties, then the grammar."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], options: Options, markers: Collection[int] = ()
    ) -> None:
        self._options = options
        self._ends = end_tokens(tokenizer, prompt)
        self._spelling = tokenizer.guidance if options.infill_sampler else None
        self.constraint: Constraint | None = None
        last = max(options.logit_bias, default=0)
        if last >= tokenizer.size:
            raise ColibriError(f"logit_bias names token {last}, and the vocabulary has {tokenizer.size}")
        if options.grammar:
            reasoning = ReasoningParser(tokenizer, prompt, options.raw)
            self.constraint = Constraint(options.grammar, tokenizer, reasoning, markers)
        self._offsets = dict(options.logit_bias)
        # For the repetition penalty: each token's latest place.
        self._places = {token: place for place, token in enumerate(prompt)} if options.repetition_penalty != 1 else {}
        self._length = len(prompt)
        self._chosen: set[int] = set()

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        penalty = self._options.repetition_penalty
        if penalty == 1 and not (self._offsets or self._options.suppress_tokens or self.constraint):
            return logits
        logits = logits.copy()
        if penalty != 1:
            window = self._options.repeat_last_n
            first = 0 if window < 0 else self._length - window
            seen = [token for token, place in self._places.items() if place >= first and token < len(logits)]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if offsets := {token: offset for token, offset in self._offsets.items() if token < len(logits)}:
            logits[list(offsets)] += np.array(list(offsets.values()), np.float32)
        if suppressed := [token for token in self._options.suppress_tokens if token < len(logits)]:
            logits[suppressed] = -np.inf
        if self.constraint:
            logits[~self.constraint.allowed()[: len(logits)]] = -np.inf
        return logits

    def _only_sure(self, logits: NDArray[np.float32], sampler: InfillSampler) -> NDArray[np.float32]:
        spelling = self._spelling
        assert spelling
        tokens = _ranked(logits, _best(logits, sampler.top_k))
        weights = np.exp(log_softmax(logits[tokens]))
        weights = weights[: weights.cumsum().searchsorted(sampler.top_p) + 1]
        candidates = dict(zip(tokens.tolist(), (weights / weights.sum()).tolist(), strict=False))
        sure = sure_tokens(candidates, self._ends, lambda token: spelling.decode_bytes([token]))
        chosen = np.full_like(logits, -np.inf)
        with np.errstate(divide="ignore"):
            chosen[list(sure)] = np.log(list(sure.values()))
        return chosen

    def choose(self, logits: NDArray[np.float32], position: int) -> int:
        options = self._options
        logits = self._adjusted(logits)
        if options.infill_sampler:
            logits = self._only_sure(logits, options.infill_sampler)
        token = sample(logits, options, position)
        if penalty := options.frequency_penalty + options.presence_penalty * (token not in self._chosen):
            self._offsets[token] = self._offsets.get(token, 0) - penalty
        self._chosen.add(token)
        self._places[token] = self._length
        self._length += 1
        if self.constraint:
            self.constraint.accept(token)
        return token

    def forced(self) -> list[int]:
        """The tokens that are sure to be chosen next."""
        return self.constraint.forced() if self.constraint else []

    @property
    def is_complete(self) -> bool:
        return bool(self.constraint and self.constraint.is_complete)
