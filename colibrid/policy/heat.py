"""How soon each of a model's experts will be chosen again.

Recency alone fails here: layers come round in a cycle, so with a small cache the least recently used expert is the very
one needed next. Heat is instead the share of tokens that choose an expert, kept over three spans of time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rates = NDArray[np.float64]

# These were chosen by replaying Granite's routing. benchmarks/replay.py holds them to other prompts.
RECENT_HALF_LIFE_TOKENS = 12
HISTORY_TOKENS = 2048  # history is a plain mean up to here, and then fades over this many tokens
_HISTORY_WEIGHT = 0.3  # against the recent rate
_LATEST_WEIGHT = 0.4  # of the last token's choice, in the chance that the next token repeats it
# However long a batch is, it counts as this many tokens: a prompt says less about the answer than the answer does.
_BATCH_AS_RECENT, _BATCH_AS_HISTORY = 8, 16
# A pin lapses while the conversation uses its expert less than this share of its history.
_LAPSE = 0.25
_LEAST_RATE = 1e-4
_DOUBT_CHOICES = 8  # that every expert is credited with, in its steady rate


class History(NamedTuple):
    """What outlives the daemon."""

    rates: Rates  # for each expert
    tokens: float  # of evidence behind them


class Heat:
    """Experts are numbered layer by layer, and every layer has as many."""

    def __init__(self, layers: int, experts: int) -> None:
        self.lessons = 0  # changes whenever the history does
        self._latest, self._recent, self._history = (np.zeros((layers, experts // layers)) for _ in range(3))
        self._evidence = np.zeros((layers, 1))
        self._is_expected = np.zeros(self._history.shape, bool)
        self._layer, self._batch_tokens = layers - 1, 1  # where the latest report left off

    @property
    def history(self) -> History:
        return History(self._history.ravel().copy(), float(self._evidence.max()))

    @property
    def is_expected(self) -> NDArray[np.bool_]:
        return self._is_expected.ravel()

    def recall(self, history: History) -> None:
        self._latest[:] = self._recent[:] = self._history[:] = history.rates.reshape(self._history.shape)
        self._evidence[:] = min(history.tokens, HISTORY_TOKENS)

    def learn(self, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> float:
        """Of `tokens` tokens, `counts[i]` chose `experts[i]`. Returns the share of the layers that this covers."""
        layers, per_layer = self._history.shape
        first, last = min(experts) // per_layer, max(experts) // per_layer
        rows, rates = slice(first, last + 1), np.zeros((last + 1 - first, per_layer))
        rates.flat[np.subtract(experts, first * per_layer)] = np.minimum(counts, tokens) / tokens
        faded = 1 - 0.5 ** (min(tokens, _BATCH_AS_RECENT) / RECENT_HALF_LIFE_TOKENS)
        weight = min(tokens, _BATCH_AS_HISTORY)
        self._latest[rows] = rates
        self._recent[rows] += (rates - self._recent[rows]) * faded
        self._evidence[rows] = np.minimum(self._evidence[rows] + weight, HISTORY_TOKENS)
        self._history[rows] += (rates - self._history[rows]) * (weight / self._evidence[rows])
        self._is_expected[rows] = False
        self._layer, self._batch_tokens = last, tokens
        self.lessons += 1
        return len(rates) / layers

    def expect(self, experts: Sequence[int]) -> None:
        """A client has guessed these for a layer that it is about to reach."""
        self._is_expected.flat[list(experts)] = True

    def forget_expected(self) -> None:
        self._is_expected.fill(False)

    def urgency(self) -> Rates:
        """For each expert, one over the number of tokens until it is likely to be chosen."""
        layers = len(self._history)
        rate = (1 - _HISTORY_WEIGHT) * self._recent + _HISTORY_WEIGHT * self._history + _LEAST_RATE
        passed_over = np.maximum(0, 1 - (1 - _LATEST_WEIGHT) * rate - _LATEST_WEIGHT * self._latest)
        if self._batch_tokens > 1:  # the layers still ahead of a batch will be tried by all its tokens
            passed_over[self._layer + 1 :] **= min(self._batch_tokens, 64)
        passed_over[self._is_expected] = 0
        until_its_layer = ((np.arange(layers) - self._layer - 1) % layers + 1) / layers
        return np.ravel(1 / (until_its_layer[:, None] + passed_over / rate))

    def steady_rates(self) -> Rates:
        """For a tier that is slow to fill: the history, drawn towards its mean while there is little of it."""
        mean = self._history.mean() + _LEAST_RATE
        return np.ravel((self._history * self._evidence + _DOUBT_CHOICES) / (self._evidence + _DOUBT_CHOICES / mean))

    def favourites(self) -> NDArray[np.intp]:
        """The experts with a history that the present conversation bears out, hottest first."""
        rates = np.where(self._recent >= _LAPSE * self._history, self._history, 0).ravel()
        return np.argsort(-rates, kind="stable")[: np.count_nonzero(rates)]
