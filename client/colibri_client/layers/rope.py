"""Rotary positions."""

import math
from typing import NamedTuple

import numpy as np

from colibri_client.runtime.batch import Batch
from colibri_kernels.common.layout import Floats1D, Floats2D, zeros
from colibri_kernels.ops import attention


class Yarn(NamedTuple):
    """Stretches a context: pairs that turn slowly are slowed by `factor`, fast ones not at all, with a ramp between."""

    factor: float
    trained_context: int
    fast_turns: float
    slow_turns: float
    is_truncated: bool


class Rope(NamedTuple):
    dim: int  # the first so many values of a head are turned
    theta: float
    gain: float = 1.0
    yarn: Yarn | None = None
    turning_share: float = 1.0  # of the pairs: the slowest stand still
    divisors: tuple[float, ...] = ()  # of each pair's frequency: how a GGUF makes them stand still

    def _frequencies(self) -> Floats1D:
        # Rounded to float32 at the same places as in transformers: far positions magnify the last bit.
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / np.float32(self.dim)
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = np.reciprocal(periods)
        if self.yarn:
            kept = 1 - self._ramp(self.yarn)
            frequencies = np.reciprocal(self.yarn.factor * periods) * (1 - kept) + frequencies * kept
        if self.divisors:
            frequencies /= np.array(self.divisors, np.float32)
        frequencies[int(self.turning_share * self.dim // 2) :] = 0
        return frequencies.astype(np.float32).ravel()

    def _ramp(self, yarn: Yarn) -> Floats1D:
        low, high = (
            self.dim * math.log(yarn.trained_context / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
            for turns in (yarn.fast_turns, yarn.slow_turns)
        )
        if yarn.is_truncated:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.dim - 1)
        return np.clip((np.arange(self.dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1).ravel()

    def record(self, batch: Batch) -> Floats2D:
        def compute() -> Floats2D:
            turns = zeros((batch.size, self.dim))
            attention.rotations(batch.program, batch.positions, self._frequencies(), self.gain, turns)
            return turns

        return batch.shared(self, compute)
