"""Which of the next layer's likely experts to ask for early, and whether looking ahead is worth its time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import Ints1D, Ints2D

# A wrong guess costs an eviction and some of a drive's idle time. A right one saves a wait.
LEAST_PRECISION = 0.4
_PRECISION_STEP = 1 / 32

# Looking is judged after each stint of forward passes, against passes without it.
STINT, SAMPLE, REST = 16, 2, 96
STINTS_BETWEEN_SAMPLES = 4
# The daemon spends about twice as long on a guess as we do, on the same cores.
LOOK_COST = 3


class Guesses:
    """Guesses are scored whether or not they are asked for, so a rank that was turned off can come back."""

    def __init__(self) -> None:
        self.right = self.wrong = 0  # of those that were asked for and not in memory
        self._precisions: dict[int, float] = {}  # by rank in the router's choice
        self._open: list[tuple[int, int, bool]] = []  # an absent expert, its rank, and whether it was asked for
        self._was_absent: NDArray[np.bool_] | None = None

    def choose(self, guessed: Ints2D, is_absent: NDArray[np.bool_]) -> list[int]:
        """From each token's guesses, best first, to the experts worth keeping or fetching, likeliest first."""
        if len(guessed) == 1:
            ranked = list(enumerate(guessed[0].tolist()))
        else:
            experts, first_seen, votes = np.unique(guessed.T, return_index=True, return_counts=True)
            ranks = np.where(votes > 1, 0, first_seen // len(guessed))
            order = np.lexsort((ranks, -votes))
            ranked = list(zip(ranks[order].tolist(), experts[order].tolist(), strict=True))
        self._was_absent = is_absent
        self._open = [
            (expert, rank, self._precisions.get(rank, 1.0) >= LEAST_PRECISION)
            for rank, expert in ranked
            if is_absent[expert]
        ]
        doubtful = {expert for expert, _, is_asked in self._open if not is_asked}
        return [expert for _, expert in ranked if expert not in doubtful]

    def score(self, is_chosen: Ints1D) -> int | None:
        """With what the guessed layer then chose. Returns how many of those were absent at the time of the guess."""
        for expert, rank, is_asked in self._open:
            is_right, precision = bool(is_chosen[expert]), self._precisions.get(rank, 2 * LEAST_PRECISION)
            self._precisions[rank] = precision + (is_right - precision) * _PRECISION_STEP
            self.right += is_asked and is_right
            self.wrong += is_asked and not is_right
        needed = None if self._was_absent is None else int(np.count_nonzero(is_chosen[self._was_absent]))
        self.forget()
        return needed

    def forget(self) -> None:
        self._open, self._was_absent = [], None


@dataclass
class Costs:
    """Of one forward pass."""

    reads: int = 0  # experts that would have been misses with no guessing
    waited_seconds: float = 0.0
    looked_seconds: float = 0.0


class Throttle:
    """Looking ahead loses where reads are short beside Python's overhead, or where guesses are poor."""

    def __init__(self) -> None:
        self._rest = self._stints = 0
        self._stint: list[Costs] = []
        self._unaided_reads = self._unaided_seconds = 0.0

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def note(self, costs: Costs) -> None:
        if self._rest:
            self._rest -= 1
            self._unaided_reads = 0.9 * self._unaided_reads + costs.reads
            self._unaided_seconds = 0.9 * self._unaided_seconds + costs.waited_seconds
        elif costs.looked_seconds:
            self._stint.append(costs)
            if len(self._stint) == STINT:
                self._judge()

    def _judge(self) -> None:
        unaided = sum(each.reads for each in self._stint) * self._unaided_seconds / (self._unaided_reads or 1)
        aided = sum(each.waited_seconds + LOOK_COST * each.looked_seconds for each in self._stint)
        if self._unaided_reads and aided > unaided:
            self._rest = REST
        elif not self._unaided_reads or self._stints % STINTS_BETWEEN_SAMPLES == 0:
            self._rest = SAMPLE
        self._stint, self._stints = [], self._stints + 1
