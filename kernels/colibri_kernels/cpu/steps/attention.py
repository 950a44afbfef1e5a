"""The steps of attention: rotary positions, grouped queries, latents, and choosing what to attend to."""

from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import (
    LATENT_HEADS,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    ceil_div,
    partial_values,
    zeros,
)
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.dense import Matrix, quantize
from colibri_kernels.ops.attention import NO_WINDOW, Heads, LatentHeads

# A batch of few tokens cuts each one's positions into parts, to make at least this many work items.
_INDEX_ITEMS = 8
_NO_SINKS = np.zeros(0, np.float32)


class KVLocation(NamedTuple):
    """Where one layer keeps the KV state of a batch's tokens."""

    encoding: str  # "f16" or "f32"
    tables: Ints1D  # for each token, the address of its sequence's block table
    positions: Ints1D
    layer_offset: int  # in bytes, inside each block

    @property
    def arguments(self) -> tuple[Ints1D, Ints1D, int]:
        """The fields that kernels take. The encoding is part of a kernel's name."""
        return self.tables, self.positions, self.layer_offset


def fill_rope_table(program: Program, positions: Ints1D, frequencies: Floats1D, gain: float, out: Floats2D) -> None:
    """Write a row for each token: the cosines of its RoPE angles, then their sines."""
    program.add("fill_rope_table", len(positions), positions, frequencies, gain, out)


def rotate(
    program: Program, x: Floats2D, first: int, heads: int, stride: int, rope_table: Floats2D, is_interleaved: bool
) -> None:
    """Apply RoPE in place to `heads` heads that lie `stride` columns apart, from column `first`."""
    program.add("rotate", len(x), x, first, heads, stride, rope_table, int(is_interleaved))


def append(
    program: Program,
    qkv: Floats2D,
    rope_table: Floats2D,
    heads: Heads,
    location: KVLocation,
    is_interleaved: bool = False,
) -> None:
    """Rotate queries and keys by `rope_table`, and store the keys and values."""
    program.add(
        f"{location.encoding}_append",
        heads.kv * len(qkv),
        qkv,
        rope_table,
        int(is_interleaved),
        *heads,
        *location.arguments,
    )


def partials_for(splits: int, queries: int, dim: int) -> Floats2D:
    """Allocate scratch for the partial results of split-KV attention. With 0 splits, it is not used."""
    return zeros((splits * queries, partial_values(dim)))


def attend(
    program: Program,
    qkv: Floats2D,
    heads: Heads,
    location: KVLocation,
    window: int,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
    sinks: Floats1D | None = None,
) -> None:
    """Causal attention over the latest `window` positions. `out` gets rows of activations."""
    queries = len(qkv) * heads.queries
    splits = len(partials) // queries
    items = heads.kv * (splits or len(qkv))
    sinks = _NO_SINKS if sinks is None else sinks
    scoring = (window, scale, sinks)
    program.add(f"{location.encoding}_attend", items, qkv, *heads, *location.arguments, *scoring, partials, out)
    if len(partials):
        visibility = (location.positions, window, NO_WINDOW, sinks)
        program.add("merge_splits", queries, partials, heads.queries, heads.dim, *visibility, heads.dim, out)
    quantize(program, out, heads.queries * heads.dim)


def append_latent(program: Program, latents: Floats2D, heads: LatentHeads, location: KVLocation) -> None:
    program.add(
        f"{location.encoding}_append_latent", len(latents), latents, heads.rank, heads.rotary, *location.arguments
    )


def absorb(program: Program, up: Matrix, queries: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """Absorb the key projection into the queries. `out` gets a row for each head of each token."""
    items = ceil_div(len(queries), TOKEN_BLOCK) * heads.queries
    program.add("absorb", items, np.array(up.describe()), queries, heads.queries, heads.nope, heads.rotary, out)


def absorb_transposed(
    program: Program, keys: Matrix, queries: Floats2D, heads: LatentHeads, parts: Floats2D, out: Floats2D
) -> None:
    """The same, with each head's key rows stored transposed. `parts` is scratch: activations for each row of `out`."""
    items = ceil_div(len(queries), TOKEN_BLOCK) * heads.queries
    by_token = out.reshape(len(queries), -1)
    program.add("separate_queries", len(out), queries, heads.nope, heads.rotary, parts, out)
    program.add("linear_by_head", items, np.array(keys.describe()), parts, 0, out.shape[1], by_token)


def attend_latent(
    program: Program,
    absorbed: Floats2D,
    heads: LatentHeads,
    location: KVLocation,
    selected: Ints2D | None,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
) -> None:
    """`out` has a row of activations for each row of `absorbed`."""
    items = len(location.positions) * ceil_div(heads.queries, LATENT_HEADS) * max(1, len(partials) // len(absorbed))
    listed = np.zeros((0, 0), np.int64) if selected is None else selected
    program.add(
        f"{location.encoding}_attend_latent",
        items,
        absorbed,
        heads.rank,
        *location.arguments,
        listed,
        scale,
        partials,
        out,
    )
    if len(partials):
        visibility = (location.positions, NO_WINDOW, listed.shape[1] or NO_WINDOW, _NO_SINKS)
        by_token = out.reshape(len(location.positions), -1)
        program.add("merge_splits", len(out), partials, heads.queries, heads.rank, *visibility, out.shape[1], by_token)
    quantize(program, out, heads.rank)


def expand(program: Program, up: Matrix, latents: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """Project each head's attended latent to its value. A head's value rows are its last in `up`."""
    items = ceil_div(len(out), TOKEN_BLOCK) * heads.queries
    skipped = up.rows // heads.queries - heads.value
    program.add("linear_by_head", items, np.array(up.describe()), latents, skipped, heads.value, out)
    quantize(program, out, heads.queries * heads.value)


def append_index(program: Program, keys: Floats2D, dim: int, location: KVLocation) -> None:
    program.add(f"{location.encoding}_append_index", len(keys), keys, dim, *location.arguments)


class Selector:
    """Each token's best `count` positions, in order. A token with no more than that has nothing listed."""

    def __init__(self, tokens: int, count: int) -> None:
        self.positions = zeros((tokens, count), np.int64)
        self._heaps = zeros((tokens * ceil_div(_INDEX_ITEMS, tokens), count), np.int64)

    def choose(
        self, program: Program, queries: Floats2D, weights: Floats2D, heads: Heads, location: KVLocation
    ) -> None:
        scoring = (queries, weights, heads.queries, heads.dim, *location.arguments)
        program.add(f"{location.encoding}_score_positions", len(self._heaps), *scoring, self._heaps)
        program.add("select_positions", len(queries), self._heaps, location.positions, self.positions)
