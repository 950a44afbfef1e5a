"""Predicts how soon each of a model's experts will be used again.

LRU fails here: layers run in a cycle, so with a small cache the least recently used expert is the very one needed next.
Instead we track an expert's heat, the share of tokens routed to it, over three spans: the latest token, the recent
ones, and a long history.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rates = NDArray[np.float64]

# These were chosen by replaying Granite's routing. benchmarks/replay.py checks them on other prompts.
RECENT_HALF_LIFE_TOKENS = 12
HISTORY_TOKENS = 2048  # history is a plain mean up to here, and then fades over this many tokens
_HISTORY_WEIGHT = 0.3  # The recent rate has the rest of the weight.
_LATEST_WEIGHT = 0.4  # How much the latest token's routing counts in predicting the next token's.
# A batch counts as this many tokens at most, since a prompt's routing predicts the answer's only weakly.
_BATCH_AS_RECENT = 8
_BATCH_AS_HISTORY = 16
# An expert loses its pin while its recent rate is below this share of its historical rate.
_PIN_MIN_RECENT_SHARE = 0.25
_RECENT_KEPT = 0.5 ** (1 / RECENT_HALF_LIFE_TOKENS)  # after a token
_CHANCE_CHANGE = 2 * (1 - _RECENT_KEPT)  # what two tokens add to a recent rate
_LEAST_RATE = 1e-4
_PRIOR_COUNT = 8  # Additive smoothing: `steady_rates` credits every expert with this many tokens.


class History(NamedTuple):
    """The long-term routing rates, which are saved across restarts."""

    rates: Rates  # for each expert
    tokens: float  # how many tokens they were measured on


class Heat:
    """Experts are numbered layer by layer, and every layer has as many. A dense model has no such layer."""

    def __init__(self, layers: int, experts: int) -> None:
        self.updates = 0  # changes whenever the history does
        shape = (layers, experts // layers if layers else 0)
        self._latest = np.zeros(shape)
        self._recent = np.zeros(shape)
        self._history = np.zeros(shape)
        self._by_expert: list[Any] = [rates.ravel().data for rates in (self._latest, self._recent, self._history)]
        self._history_tokens = np.zeros((layers, 1))
        self._is_predicted = np.zeros(self._history.shape, bool)
        self._layer = layers - 1  # the last layer of the latest report
        self._batch_tokens = 1  # the tokens in the latest report

    @property
    def history(self) -> History:
        return History(self._history.ravel().copy(), float(self._history_tokens.max(initial=0)))

    @property
    def is_predicted(self) -> NDArray[np.bool_]:
        return self._is_predicted.ravel()

    def restore(self, history: History) -> None:
        self._latest[:] = self._recent[:] = self._history[:] = history.rates.reshape(self._history.shape)
        self._history_tokens[:] = min(history.tokens, HISTORY_TOKENS)

    def learn(self, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> float:
        """Add routing counts: of `tokens` tokens, `counts[i]` were routed to `experts[i]`.

        Returns the share of the layers that they cover.
        """
        layers, per_layer = self._history.shape
        first = min(experts) // per_layer
        last = max(experts) // per_layer
        if first == last and tokens == 1:
            self._learn_token(first, experts, counts)
        else:
            self._learn_batch(slice(first, last + 1), tokens, experts, counts)
        self._layer = last
        self._batch_tokens = tokens
        self.updates += 1
        return (last + 1 - first) / layers

    def _learn_batch(self, rows: slice, tokens: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        rates = np.zeros_like(self._latest[rows])
        rates.flat[np.subtract(experts, rows.start * rates.shape[1])] = np.minimum(counts, tokens) / tokens
        faded = 1 - 0.5 ** (min(tokens, _BATCH_AS_RECENT) / RECENT_HALF_LIFE_TOKENS)
        weight = min(tokens, _BATCH_AS_HISTORY)
        self._latest[rows] = rates
        self._recent[rows] += (rates - self._recent[rows]) * faded
        self._history_tokens[rows] = np.minimum(self._history_tokens[rows] + weight, HISTORY_TOKENS)
        self._history[rows] += (rates - self._history[rows]) * (weight / self._history_tokens[rows])
        self._is_predicted[rows] = False

    def _learn_token(self, layer: int, experts: Sequence[int], counts: Sequence[int]) -> None:
        """`_learn_batch` for one token in one layer. It comes with every miss, so it makes few calls to NumPy."""
        tokens = min(self._history_tokens.item(layer) + 1, HISTORY_TOKENS)
        self._history_tokens[layer] = tokens
        self._latest[layer] = self._is_predicted[layer] = 0
        self._recent[layer] *= _RECENT_KEPT
        self._history[layer] *= 1 - 1 / tokens
        latest, recent, history = self._by_expert
        for expert, count in zip(experts, counts, strict=True):
            if count and not latest[expert]:
                latest[expert] = 1
                recent[expert] += 1 - _RECENT_KEPT
                history[expert] += 1 / tokens

    def mark_predicted(self, experts: Sequence[int]) -> None:
        """A client is prefetching these for a layer that it is about to reach."""
        self._is_predicted.flat[list(experts)] = True

    def clear_predictions(self) -> None:
        self._is_predicted.fill(False)

    def reuse_scores(self) -> Rates:
        """For each expert, one over the expected number of tokens until its next use."""
        layers = len(self._history)
        rate = (1 - _HISTORY_WEIGHT) * self._recent + _HISTORY_WEIGHT * self._history + _LEAST_RATE
        miss_chance = np.maximum(0, 1 - (1 - _LATEST_WEIGHT) * rate - _LATEST_WEIGHT * self._latest)
        if self._batch_tokens > 1:  # Every token of the batch has a chance to use the layers that are still to run.
            miss_chance[self._layer + 1 :] **= min(self._batch_tokens, 64)
        miss_chance[self._is_predicted] = 0
        until_its_layer = ((np.arange(layers) - self._layer - 1) % layers + 1) / layers
        return np.ravel(1 / (until_its_layer[:, None] + miss_chance / rate))

    def steady_rates(self) -> Rates:
        """The history, smoothed towards its mean while it is short."""
        mean = self._history.mean() + _LEAST_RATE
        return np.ravel(
            (self._history * self._history_tokens + _PRIOR_COUNT) / (self._history_tokens + _PRIOR_COUNT / mean)
        )

    def conversation_rates(self) -> Rates:
        """What VRAM goes by: the history, moved towards the recent rates by as much as chance doesn't explain.

        One conversation's experts say little of the next one's. But following noise would only cost copies.
        """
        steady = self.steady_rates()
        change = self._recent.ravel() - steady
        return steady + change - np.clip(change, -_CHANCE_CHANGE, _CHANCE_CHANGE)

    def hottest(self) -> NDArray[np.intp]:
        """The experts that are hot in the history and still in recent use, hottest first."""
        rates = np.where(self._recent >= _PIN_MIN_RECENT_SHARE * self._history, self._history, 0).ravel()
        return np.argsort(-rates, kind="stable")[: np.count_nonzero(rates)]
