"""Autotuning long prompts: whether it is faster to stream experts to the GPU, or to compute them on the CPU."""

from dataclasses import dataclass, field

LONG_PROMPT_TOKENS = 128  # below this an expert gets too few tokens to repay the copy
RETRY_LAYERS = 24  # the slower way gets one layer in so many, in case it has become the faster
_TRIAL_LAYERS = 2  # for each way, since the first also pays for setting up


@dataclass
class Autotuner:
    """Measures both ways, for batches of one size."""

    layers: int = 0
    _costs: dict[bool, float] = field(default_factory=dict)  # seconds per assignment, streamed or not

    def should_stream(self) -> bool:
        """Decide whether the next layer's experts are streamed to the GPU."""
        self.layers += 1
        if self.layers <= 2 * _TRIAL_LAYERS or len(self._costs) < 2:
            return self.layers % 2 == 0
        is_streaming_faster = self._costs[True] < self._costs[False]
        is_retry = self.layers % RETRY_LAYERS == 0
        return not is_streaming_faster if is_retry else is_streaming_faster

    def note(self, was_streamed: bool, seconds: float, assignments: int) -> None:
        cost = seconds / assignments
        known = self._costs.get(was_streamed, cost)
        self._costs[was_streamed] = min(cost, known) if self.layers <= 2 * _TRIAL_LAYERS else (cost + known) / 2
