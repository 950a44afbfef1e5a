"""Choosing the next token. It depends on the logits, the request and the tokens so far, and on nothing else."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from colibri_client.generation.grammars import Constraint
from colibri_client.generation.options import Options
from colibri_client.generation.reasoning import ReasoningScanner
from colibri_client.generation.report import Logprobs
from colibri_client.generation.tokenizer import Tokenizer
from colibrid.errors import ColibriError

_LOWEST = np.finfo(np.float32).min  # a token that is ruled out lies below it


def _uniform(seed: int, position: int) -> float:
    return (xxhash.xxh3_64_intdigest(b"%d %d" % (seed, position)) >> 11) / (1 << 53)


def _ranked(logits: NDArray[np.float32], top_k: int) -> NDArray[np.intp]:
    """The best tokens, best first, and of equals the lowest id."""
    floor = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
    candidates = np.flatnonzero(logits >= max(floor, _LOWEST))
    return candidates[np.argsort(-logits[candidates], kind="stable")][: top_k or None]


def sample(logits: NDArray[np.float32], options: Options, position: int) -> int:
    """Temperature, then top-k, top-p and min-p: the order that transformers uses."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ColibriError("the model computed logits that aren't numbers: its weights may be damaged")
    if options.temperature == 0:
        return best
    tokens = _ranked(logits, options.top_k)
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / options.temperature)
    totals = weights.cumsum()
    kept = min(totals.searchsorted(options.top_p * totals[-1]) + 1, np.count_nonzero(weights >= options.min_p))
    drawn = totals[:kept].searchsorted(_uniform(options.seed, position) * totals[kept - 1], side="right")
    return int(tokens[min(drawn, kept - 1)])


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    logprobs = log_softmax(logits)
    best = _ranked(logits, count).tolist() if count else []
    return Logprobs(token, float(logprobs[token]), [(rival, float(logprobs[rival])) for rival in best])


class Sampler:
    """Before `sample`: the repetition penalty, then the bias and the other penalties, then the grammar."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: Options) -> None:
        self._options, self._constraint = options, None
        if (last := max(options.logit_bias, default=0)) >= tokenizer.size:
            raise ColibriError(f"logit_bias names token {last}, and the vocabulary has {tokenizer.size}")
        if options.grammar:
            self._constraint = Constraint(options.grammar, tokenizer, ReasoningScanner(tokenizer, prompt, options.raw))
        self._offsets = dict(options.logit_bias)
        self._repeated = set(prompt) if options.repetition_penalty != 1 else set()
        self._chosen: set[int] = set()

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        logits, penalty = logits.copy(), self._options.repetition_penalty
        if penalty != 1:
            seen = [token for token in self._repeated | self._chosen if token < len(logits)]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if offsets := {token: offset for token, offset in self._offsets.items() if token < len(logits)}:
            logits[list(offsets)] += np.array(list(offsets.values()), np.float32)
        if self._constraint:
            logits[~self._constraint.allowed()[: len(logits)]] = -np.inf
        return logits

    def choose(self, logits: NDArray[np.float32], position: int) -> int:
        options = self._options
        token = sample(self._adjusted(logits), options, position)
        if penalty := options.frequency_penalty + options.presence_penalty * (token not in self._chosen):
            self._offsets[token] = self._offsets.get(token, 0) - penalty
        self._chosen.add(token)
        if self._constraint:
            self._constraint.accept(token)
        return token

    def forced(self) -> list[int]:
        """The tokens that are sure to be chosen next."""
        return self._constraint.forced() if self._constraint else []

    @property
    def is_complete(self) -> bool:
        return bool(self._constraint and self._constraint.is_complete)
