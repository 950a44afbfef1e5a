"""The ops of gated DeltaNets and short convolutions, which keep a state of one size in place of keys and values.

Each token of a pass has the address of the state that it starts from, and of the state that it leaves. A layer's part
lies `state_offset` bytes into both. A sequence's next token starts from the state that the last one left. Only the
last state that is left at an address counts, and a sequence never leaves one where it started.
"""

from typing import NamedTuple

from colibri_kernels.common.layout import PANEL, Floats1D, Floats2D, Ints1D, padded
from colibri_kernels.ops.operands import Buffer


class DeltaHeads(NamedTuple):
    keys: int  # and as many queries
    values: int
    key_dim: int
    value_dim: int

    @property
    def key_width(self) -> int:
        return self.keys * self.key_dim

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def state_values(self) -> int:
        """Each value head has a matrix of key_dim rows, which is stored in strips of one panel of columns."""
        return self.values * self.key_dim * padded(self.value_dim)

    @property
    def strips(self) -> int:
        return self.values * padded(self.value_dim) // PANEL


class Convolve(NamedTuple):
    """The SiLU of a causal convolution of each column. Its state is the inputs of the tokens just before."""

    x: Buffer
    taps: Floats2D  # a row for each vector of columns, which has a vector for each tap, the oldest first
    state_offset: int
    out: Buffer


class ShortConvolution(NamedTuple):
    """The same with no SiLU. Each token may add its own values to the taps."""

    x: Buffer
    taps: Floats2D
    token_taps: Buffer | None  # a row of it is laid out as all of `taps` is
    state_offset: int
    out: Buffer


class DeltaGates(NamedTuple):
    """In place: the first half of `x` becomes beta = sigmoid(x), and the second exp(rate * softplus(x + bias))."""

    x: Buffer
    rates: Floats1D  # padded like half a row, as the biases are
    biases: Floats1D


class ChannelDecays(NamedTuple):
    """In place: x becomes exp(bound * sigmoid(-rate * (x + bias))). With a bound of 0, it is as in `DeltaGates`."""

    x: Buffer
    rates: Floats1D  # padded like a row, as the biases are
    biases: Floats1D
    bound: float


class DeltaRule(NamedTuple):
    """For each value head: S *= decay; S += key * beta * (value - key . S); out = query . S"""

    qkv: Buffer  # all queries, all keys and all values, with no padding between them
    gates: Buffer  # from `DeltaGates`
    heads: DeltaHeads
    key_heads: Ints1D  # the one that each value head uses
    state_offset: int
    out: Buffer
    decays: Buffer | None = None  # one for each column of the keys, in place of each head's in `gates`
