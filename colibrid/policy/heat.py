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
_PIN_MIN_RECENT_SHARE = 0.25
_LEAST_RATE = 1e-4
_PRIOR_COUNT = 8  # that every expert is credited with, in its steady rate


class History(NamedTuple):
    """What outlives the daemon."""

    rates: Rates  # for each expert
    tokens: float  # of evidence behind them


class Heat:
    """Experts are numbered layer by layer, and every layer has as many."""

    def __init__(self, layers: int, experts: int) -> None:
        self.updates = 0  # changes whenever the history does
        self._latest, self._recent, self._history = (np.zeros((layers, experts // layers)) for _ in range(3))
        self._history_tokens = np.zeros((layers, 1))
        self._is_predicted = np.zeros(self._history.shape, bool)
        self._layer, self._batch_tokens = layers - 1, 1  # where the latest report left off

    @property
    def history(self) -> History:
        return History(self._history.ravel().copy(), float(self._history_tokens.max()))

    @property
    def is_predicted(self) -> NDArray[np.bool_]:
        return self._is_predicted.ravel()

    def restore(self, history: History) -> None:
        self._latest[:] = self._recent[:] = self._history[:] = history.rates.reshape(self._history.shape)
        self._history_tokens[:] = min(history.tokens, HISTORY_TOKENS)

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
        self._history_tokens[rows] = np.minimum(self._history_tokens[rows] + weight, HISTORY_TOKENS)
        self._history[rows] += (rates - self._history[rows]) * (weight / self._history_tokens[rows])
        self._is_predicted[rows] = False
        self._layer, self._batch_tokens = last, tokens
        self.updates += 1
        return len(rates) / layers

    def mark_predicted(self, experts: Sequence[int]) -> None:
        """A client has guessed these for a layer that it is about to reach."""
        self._is_predicted.flat[list(experts)] = True

    def clear_predictions(self) -> None:
        self._is_predicted.fill(False)

    def reuse_scores(self) -> Rates:
        """For each expert, one over the number of tokens until it is likely to be chosen."""
        layers = len(self._history)
        rate = (1 - _HISTORY_WEIGHT) * self._recent + _HISTORY_WEIGHT * self._history + _LEAST_RATE
        miss_chance = np.maximum(0, 1 - (1 - _LATEST_WEIGHT) * rate - _LATEST_WEIGHT * self._latest)
        if self._batch_tokens > 1:  # the layers still ahead of a batch will be tried by all its tokens
            miss_chance[self._layer + 1 :] **= min(self._batch_tokens, 64)
        miss_chance[self._is_predicted] = 0
        until_its_layer = ((np.arange(layers) - self._layer - 1) % layers + 1) / layers
        return np.ravel(1 / (until_its_layer[:, None] + miss_chance / rate))

    def steady_rates(self) -> Rates:
        """For a tier that is slow to fill: the history, drawn towards its mean while there is little of it."""
        mean = self._history.mean() + _LEAST_RATE
        return np.ravel(
            (self._history * self._history_tokens + _PRIOR_COUNT) / (self._history_tokens + _PRIOR_COUNT / mean)
        )

    def hottest(self) -> NDArray[np.intp]:
        """The experts with a history that the present conversation bears out, hottest first."""
        rates = np.where(self._recent >= _PIN_MIN_RECENT_SHARE * self._history, self._history, 0).ravel()
        return np.argsort(-rates, kind="stable")[: np.count_nonzero(rates)]
