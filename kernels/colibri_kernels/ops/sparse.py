"""The ops of sparse attention by groups of positions (QSA).

Their cache has a padded row for each position, head after head, so that any selection is cheap to read.
"""

from typing import NamedTuple

from colibri_kernels.ops.attention import Heads, KVRegion, Selection
from colibri_kernels.ops.operands import Buffer


class AppendRows(NamedTuple):
    """Store `heads` runs of `dim` columns, from column `first`. Only the last position of each group is stored."""

    x: Buffer
    first: int
    heads: int
    dim: int
    kv: KVRegion
    group: int = 1


class AverageRows(NamedTuple):
    """For a token that ends a group, the mean of the group's stored rows. Other tokens get zeros."""

    dim: int
    kv: KVRegion
    group: int
    out: Buffer


class SelectGroups(NamedTuple):
    """Score each finished group by the row of its last position, and keep each token's best."""

    queries: Buffer
    heads: Heads
    kv: KVRegion
    out: Selection


class AttendRows(NamedTuple):
    """Grouped-query attention over each token's selection. `out` gets activations."""

    queries: Buffer
    heads: Heads
    keys: KVRegion
    values: KVRegion
    selection: Selection
    scale: float
    out: Buffer
