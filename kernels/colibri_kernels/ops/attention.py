"""The ops of attention: rotary positions, grouped queries, latents, and choosing what to attend to."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Floats2D, Ints1D
from colibri_kernels.ops.operands import Buffer, Weight

NO_WINDOW = 1 << 40
TIME, ROW, COLUMN, AXES = range(4)


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int


class LatentHeads(NamedTuple):
    queries: int
    rank: int  # the size of the latent (kv_lora_rank)
    nope: int  # the size of the part of a query or key that RoPE leaves alone
    rotary: int
    value: int


class KVRegion(NamedTuple):
    """One layer's part of every KV block."""

    encoding: str  # "f16" or "f32"
    offset: int  # in bytes


class Selection(NamedTuple):
    """The positions that each token attends to, once it has more than `size`.

    They are chosen in groups of neighbours, and those of a token's unfinished group are always among them. So a token
    has up to `group - 1` fewer than `size`. Like buffers, equal selections are the same memory.
    """

    size: int
    group: int = 1


class FillRopeTable(NamedTuple):
    """A row for each token: the cosines of its RoPE angles, then their sines, all times `gain`."""

    frequencies: Floats1D
    gain: float
    out: Buffer
    shift: int = 0  # added to each position
    # In a model that sees images, a token has a time, a row and a column. This says which of them each pair takes.
    axes: Ints1D | None = None


class FillLogScales(NamedTuple):
    """The first column of each token's row gets 1 + alpha * log(max(1, (position + 1) / floor))."""

    floor: int
    alpha: float
    out: Buffer


class ClipHeads(NamedTuple):
    """In place: multiply each head by its gains, shorten it to an L2 norm of `limit`, and then scale it."""

    x: Buffer
    gains: Floats2D  # a row for each head
    limit: float
    scales: Buffer | None  # from `FillLogScales`


class Rotate(NamedTuple):
    """Apply RoPE in place to `heads` heads that lie `stride` columns apart, from column `first`."""

    x: Buffer
    first: int
    heads: int
    stride: int
    table: Buffer
    is_interleaved: bool  # it pairs neighbours, and not the two halves


class AppendKV(NamedTuple):
    """Apply any RoPE to the queries and keys, and store the keys and values in the cache."""

    qkv: Buffer
    table: Buffer | None
    is_interleaved: bool
    heads: Heads
    kv: KVRegion


class Attend(NamedTuple):
    """Causal grouped-query attention over the latest `window` positions. `out` gets activations."""

    qkv: Buffer
    heads: Heads
    kv: KVRegion
    window: int
    scale: float
    out: Buffer
    # For each head, one more score in the softmax, which has no value. In a buffer, each token has its own.
    sinks: Floats1D | Buffer | None = None
    # A score may gain the product of its head's relative state with its distance's column of `relative_table`.
    relative_states: Buffer | None = None
    relative_table: Floats2D | None = None  # from the farthest distance to 0, with a vector of zeros on either side
    sees_ahead: bool = False  # up to each token's last position, such as its image's end. The window starts as before


class AppendLatent(NamedTuple):
    latents: Buffer
    heads: LatentHeads
    kv: KVRegion


class AbsorbKeys(NamedTuple):
    """Take the key projection into the queries. `out` gets a row for each head of each token."""

    weight: Weight
    is_transposed: bool  # as a GGUF has it. Otherwise the weight has each head's key rows, and then its value rows
    queries: Buffer
    heads: LatentHeads
    out: Buffer


class AttendLatent(NamedTuple):
    """`out` gets a row of activations for each row of `queries`. With no selection it attends to every position."""

    queries: Buffer
    heads: LatentHeads
    kv: KVRegion
    selection: Selection | None
    scale: float
    out: Buffer


class ExpandValues(NamedTuple):
    """Project each head's attended latent to its value. A head's value rows are its last in `weight`."""

    weight: Weight
    latents: Buffer
    heads: LatentHeads
    out: Buffer


class AppendIndexKeys(NamedTuple):
    keys: Buffer
    dim: int
    kv: KVRegion


class SelectPositions(NamedTuple):
    """Score every earlier position by the indexer's keys, and keep each token's best."""

    queries: Buffer
    head_weights: Buffer
    heads: Heads
    kv: KVRegion
    out: Selection
