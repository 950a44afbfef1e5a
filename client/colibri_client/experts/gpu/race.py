"""Whether a long prompt's experts are faster carried to the GPU or computed where they lie. Only measuring tells."""

from dataclasses import dataclass, field

LONG_PROMPT_TOKENS = 128  # below this an expert meets too few tokens to repay its trip
RETRY_LAYERS = 24  # the slower way gets one layer in so many, in case it has become the faster
_TRIAL_LAYERS = 2  # for each way, since the first also pays for setting up


@dataclass
class Race:
    """For batches of one size."""

    layers: int = 0
    _costs: dict[bool, float] = field(default_factory=dict)  # seconds for a seat, by whether it was carried

    def should_carry(self) -> bool:
        """For the next layer."""
        self.layers += 1
        if self.layers <= 2 * _TRIAL_LAYERS or len(self._costs) < 2:
            return self.layers % 2 == 0
        return (self._costs[True] < self._costs[False]) != (self.layers % RETRY_LAYERS == 0)

    def note(self, was_carried: bool, seconds: float, assignments: int) -> None:
        cost = seconds / assignments
        known = self._costs.get(was_carried, cost)
        self._costs[was_carried] = min(cost, known) if self.layers <= 2 * _TRIAL_LAYERS else (cost + known) / 2
