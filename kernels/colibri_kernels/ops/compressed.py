"""The ops of attention to compressed state, where one row stands for each group of `ratio` positions.

A group's row lies in the KV block of its last position. Groups are pooled column by column, with a softmax over their
members' gates as the weights.
"""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Floats2D
from colibri_kernels.ops.attention import Heads, KVRegion, Selection
from colibri_kernels.ops.operands import Buffer


class Compress(NamedTuple):
    """For a token that ends a group, the pooled row. Other tokens get zeros.

    The unfinished group is recurrent state, as `recurrent.py` describes it. Where groups overlap, a token has two rows
    of values and gates: the first for the next group, and the second for its own.
    """

    x: Buffer  # the values and then the gates, each padded
    dim: int
    biases: Floats2D  # of the gates, for each place in a group
    overlaps: bool
    state_offset: int
    out: Buffer


class PoolRows(NamedTuple):
    """The same, from rows that `AppendRows` has stored for each position."""

    values: KVRegion
    gates: KVRegion
    biases: Floats2D  # padded like a row of `out`
    out: Buffer


class AppendCompressed(NamedTuple):
    """Store the row of each token that ends a group."""

    x: Buffer
    dim: int
    ratio: int
    kv: KVRegion


class SelectCompressed(NamedTuple):
    """Score each finished group by its row, as `SelectPositions` does a position, and keep each token's best."""

    queries: Buffer
    head_weights: Buffer
    heads: Heads
    kv: KVRegion
    out: Selection


class AttendCompressed(NamedTuple):
    """Attention over the latest `window` positions, and then the selected groups or else all that are finished.

    Every row is both key and value, for all heads.
    """

    queries: Buffer
    heads: Heads
    recent: KVRegion  # from `AppendRows`
    window: int
    compressed: KVRegion
    ratio: int  # 0 in a layer that has only the window
    selection: Selection | None
    sinks: Floats1D
    scale: float
    out: Buffer
