"""Which of the next layer's predicted experts to prefetch, and whether predicting is worth its time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import Ints1D, Ints2D

# A wrong prefetch costs an eviction and some of a drive's idle time. A right one saves a wait.
MIN_PRECISION = 0.4
_PRECISION_STEP = 1 / 32

# Prefetch is judged after each trial of so many forward passes, against baseline passes without it.
TRIAL_PASSES = 16
BASELINE_PASSES = 2
PAUSED_PASSES = 96  # after a trial that it lost
TRIALS_BETWEEN_BASELINES = 4
# The daemon spends about twice as long on a prediction as we do, on the same cores.
PREDICTION_COST = 3


class Predictor:
    """Tracks how often each rank of the router's top k is predicted right, and prefetches only the reliable ranks.

    Predictions are scored whether or not they are prefetched, so a rank that was turned off can come back.
    """

    def __init__(self) -> None:
        self.right = self.wrong = 0  # counts of prefetches of absent experts
        self._precisions: dict[int, float] = {}  # by rank in the router's top k
        self._unscored: list[tuple[int, int, bool]] = []  # (absent expert, rank, whether it was prefetched)
        self._was_absent: NDArray[np.bool_] | None = None

    def choose(self, predicted: Ints2D, is_absent: NDArray[np.bool_], is_exact: bool = False) -> list[int]:
        """From each token's predicted experts, return those worth keeping or fetching, the likeliest first."""
        if len(predicted) == 1:
            ranked = list(enumerate(predicted[0].tolist()))
        else:
            experts, first_seen, votes = np.unique(predicted.T, return_index=True, return_counts=True)
            ranks = np.where(votes > 1, 0, first_seen // len(predicted))
            order = np.lexsort((ranks, -votes))
            ranked = list(zip(ranks[order].tolist(), experts[order].tolist(), strict=True))
        self._was_absent = is_absent
        if is_exact:  # It says nothing of how good the guesses are.
            self.right += sum(int(is_absent[expert]) for _, expert in ranked)
            return list(dict.fromkeys(expert for _, expert in ranked))
        self._unscored = [
            (expert, rank, self._precisions.get(rank, 1.0) >= MIN_PRECISION)
            for rank, expert in ranked
            if is_absent[expert]
        ]
        doubtful = {expert for expert, _, is_prefetched in self._unscored if not is_prefetched}
        return [expert for _, expert in ranked if expert not in doubtful]

    def score(self, is_chosen: Ints1D) -> int | None:
        """Score the last prediction against the experts that the layer then chose.

        Return how many of those were absent at the time of the prediction, or None if there was none.
        """
        for expert, rank, is_prefetched in self._unscored:
            is_right = bool(is_chosen[expert])
            precision = self._precisions.get(rank, 2 * MIN_PRECISION)
            self._precisions[rank] = precision + (is_right - precision) * _PRECISION_STEP
            self.right += is_prefetched and is_right
            self.wrong += is_prefetched and not is_right
        needed = None if self._was_absent is None else int(np.count_nonzero(is_chosen[self._was_absent]))
        self.forget()
        return needed

    def forget(self) -> None:
        self._unscored = []
        self._was_absent = None


@dataclass
class PassCosts:
    """What one forward pass spent on misses and on prediction."""

    reads: int = 0  # experts that would have been misses with no prefetch
    waited_seconds: float = 0.0
    prediction_seconds: float = 0.0


class PrefetchThrottle:
    """Pauses prefetch while it loses time, as it does if reads are short or predictions are poor."""

    def __init__(self) -> None:
        self._paused_passes = self._trials = 0
        self._trial: list[PassCosts] = []
        self._baseline_reads = self._baseline_seconds = 0.0

    @property
    def is_paused(self) -> bool:
        return self._paused_passes > 0

    def note(self, costs: PassCosts) -> None:
        if self._paused_passes:
            self._paused_passes -= 1
            self._baseline_reads = 0.9 * self._baseline_reads + costs.reads
            self._baseline_seconds = 0.9 * self._baseline_seconds + costs.waited_seconds
        elif costs.prediction_seconds:
            self._trial.append(costs)
            if len(self._trial) == TRIAL_PASSES:
                self._judge()

    def _judge(self) -> None:
        without_prefetch = (
            sum(each.reads for each in self._trial) * self._baseline_seconds / (self._baseline_reads or 1)
        )
        with_prefetch = sum(each.waited_seconds + PREDICTION_COST * each.prediction_seconds for each in self._trial)
        if self._baseline_reads and with_prefetch > without_prefetch:
            self._paused_passes = PAUSED_PASSES
        elif not self._baseline_reads or self._trials % TRIALS_BETWEEN_BASELINES == 0:
            self._paused_passes = BASELINE_PASSES
        self._trial = []
        self._trials = self._trials + 1
