"""Rotary positions."""

import math
from typing import NamedTuple

import numpy as np

from colibri_client.layers.parts import DenseWeights
from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops import Buffer, OpList, attention

_STORED_DIVISORS = "model.rope_divisors.weight"  # a GGUF's `rope_freqs`


class Yarn(NamedTuple):
    """YaRN divides low frequencies by `factor` and keeps high ones, with a linear ramp between."""

    factor: float
    trained_context: int
    beta_fast: float
    beta_slow: float
    is_truncated: bool


class Llama3Scaling(NamedTuple):
    """Llama 3 also divides only low frequencies. Its ramp is linear in their rotations within the trained context."""

    factor: float
    trained_context: int
    low_freq_factor: float
    high_freq_factor: float

    def scale(self, frequencies: Floats1D) -> Floats1D:
        rotations = self.trained_context / (2 * math.pi / frequencies)
        kept = np.clip((rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return ((1 - kept) * frequencies / self.factor + kept * frequencies).astype(np.float32).ravel()


class Rope(NamedTuple):
    dim: int  # the first so many values of a head are rotated
    theta: float
    gain: float = 1.0
    yarn: Yarn | None = None
    rotary_fraction: float = 1.0  # of the pairs. The rest, which have the lowest frequencies, are not rotated
    divisors: tuple[float, ...] = ()  # of each pair's frequency
    llama3: Llama3Scaling | None = None
    is_reversed: bool = False
    axes: tuple[int, ...] = ()  # in a model that sees images, which of a token's positions each pair takes

    def reversed(self) -> "Rope":
        """It turns the other way."""
        return self._replace(is_reversed=not self.is_reversed)

    def with_stored_divisors(self, weights: DenseWeights) -> "Rope":
        """A GGUF states Llama 3's scaling, and Gemma's unrotated pairs, as a divisor for each frequency."""
        if _STORED_DIVISORS not in weights:
            return self
        stored = weights.vector(_STORED_DIVISORS, self.dim // 2)
        return self._replace(divisors=tuple((stored * np.array(self.divisors or 1.0)).tolist()))

    def frequencies(self) -> Floats1D:
        # Rounded to float32 at the same places as in transformers: far positions magnify the last bit.
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / np.float32(self.dim)
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = np.reciprocal(periods)
        if self.yarn:
            kept = 1 - self._ramp(self.yarn)
            frequencies = np.reciprocal(self.yarn.factor * periods) * (1 - kept) + frequencies * kept
        if self.llama3:
            frequencies = self.llama3.scale(frequencies.ravel())
        if self.divisors:
            frequencies /= np.array(self.divisors, np.float32)
        frequencies[int(self.rotary_fraction * self.dim // 2) :] = 0
        return (-frequencies if self.is_reversed else frequencies).astype(np.float32).ravel()

    def _ramp(self, yarn: Yarn) -> Floats1D:
        low, high = (
            self.dim * math.log(yarn.trained_context / (rotations * 2 * math.pi)) / (2 * math.log(self.theta))
            for rotations in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.is_truncated:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, self.dim - 1)
        return np.clip((np.arange(self.dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1).ravel()

    def record(self, ops: OpList, shift: int = 0) -> Buffer:
        """Record the pass's RoPE table, once for all layers that have these parameters. `shift` moves the positions."""
        table = ops.buffer(f"table of {self}, shifted by {shift}", self.dim)
        if ops.is_first_use(table):
            axes = np.array(self.axes) if self.axes else None
            ops.add(attention.FillRopeTable(self.frequencies(), self.gain, table, shift, axes))
        return table
