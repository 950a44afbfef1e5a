"""The ops that only an encoder has. A pass of an encoder holds all of each of its sequences."""

from typing import NamedTuple

from colibri_kernels.ops.attention import Heads, KVRegion
from colibri_kernels.ops.operands import Buffer, Weight


class EmbedPositions(NamedTuple):
    """The table's row for each token's position."""

    table: Weight
    out: Buffer


class EmbedTokenTypes(NamedTuple):
    """The table's row for each token's type, which tells the two texts of a pair apart."""

    table: Weight
    out: Buffer


class AttendBidirectional(NamedTuple):
    """Store the keys and values in `kv`, and attend to all of each token's sequence. `out` gets activations."""

    qkv: Buffer
    heads: Heads
    kv: KVRegion
    scale: float
    out: Buffer


class Gelu(NamedTuple):
    """`out` gets activations: x times the normal distribution's CDF at x."""

    x: Buffer
    columns: int
    out: Buffer
