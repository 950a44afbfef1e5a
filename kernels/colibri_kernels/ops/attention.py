"""The operations of attention: rotary positions, grouped queries, latents, and choosing what to attend to."""

from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import (
    LATENT_HEADS,
    TOKEN_BLOCK,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    partial_values,
    pieces_of,
    zeros,
)
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops.dense import Matrix, quantize

NO_WINDOW = 1 << 40
# A batch of few tokens cuts each one's positions into parts, to make at least this many pieces.
_INDEX_PIECES = 8


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int


class LatentHeads(NamedTuple):
    queries: int
    rank: int  # of the latent
    plain: int  # the part of a query or key that has no position
    rotary: int
    value: int


class KVPlace(NamedTuple):
    """Where one layer keeps the state of a batch's tokens."""

    encoding: str  # "f16" or "f32"
    tables: Ints1D  # for each token, the address of its sequence's list of block addresses
    positions: Ints1D
    layer_offset: int  # in bytes, inside each block


def rotations(program: Program, positions: Ints1D, frequencies: Floats1D, gain: float, out: Floats2D) -> None:
    """Each token's RoPE cosines, then its sines."""
    program.add("rotations", len(positions), positions, frequencies, gain, out)


def rotate(
    program: Program, x: Floats2D, first: int, heads: int, stride: int, turns: Floats2D, is_interleaved: bool
) -> None:
    program.add("rotate", len(x), x, first, heads, stride, turns, int(is_interleaved))


def append(
    program: Program, qkv: Floats2D, turns: Floats2D, heads: Heads, place: KVPlace, is_interleaved: bool = False
) -> None:
    """Rotate queries and keys by `turns`, and store the keys and values."""
    program.add(f"{place.encoding}_append", heads.kv * len(qkv), qkv, turns, int(is_interleaved), *heads, *place[1:])


def partials_for(spans: int, queries: int, dim: int) -> Floats2D:
    """Scratch in which so many spans can be computed apart. With none, each query takes all its spans at once."""
    return zeros((spans * queries, partial_values(dim)))


def attend(
    program: Program,
    qkv: Floats2D,
    heads: Heads,
    place: KVPlace,
    window: int,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
) -> None:
    """Causally, over the latest `window` positions, into activations."""
    queries = len(qkv) * heads.queries
    pieces = heads.kv * (len(partials) // queries or len(qkv))
    program.add(f"{place.encoding}_attend", pieces, qkv, *heads, *place[1:], window, scale, partials, out)
    if len(partials):
        seen = (place.positions, window, NO_WINDOW)
        program.add("merge_spans", queries, partials, heads.queries, heads.dim, *seen, heads.dim, out)
    quantize(program, out, heads.queries * heads.dim)


def append_latent(program: Program, latents: Floats2D, heads: LatentHeads, place: KVPlace) -> None:
    program.add(f"{place.encoding}_append_latent", len(latents), latents, heads.rank, heads.rotary, *place[1:])


def absorb(program: Program, up: Matrix, queries: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """Turn each head's query into one that meets latents: a row of `out` for each head of each token."""
    pieces = pieces_of(len(queries), TOKEN_BLOCK) * heads.queries
    program.add("absorb", pieces, np.array(up.describe()), queries, heads.queries, heads.plain, heads.rotary, out)


def absorb_transposed(
    program: Program, keys: Matrix, queries: Floats2D, heads: LatentHeads, parts: Floats2D, out: Floats2D
) -> None:
    """The same, with each head's key rows stored transposed. `parts` is scratch: activations for each row of `out`."""
    pieces, by_token = pieces_of(len(queries), TOKEN_BLOCK) * heads.queries, out.reshape(len(queries), -1)
    program.add("part_queries", len(out), queries, heads.plain, heads.rotary, parts, out)
    program.add("by_head", pieces, np.array(keys.describe()), parts, 0, out.shape[1], by_token)


def attend_latent(
    program: Program,
    absorbed: Floats2D,
    heads: LatentHeads,
    place: KVPlace,
    selected: Ints2D | None,
    scale: float,
    partials: Floats2D,
    out: Floats2D,
) -> None:
    """`out` has a row of activations for each row of `absorbed`."""
    pieces = len(place.positions) * pieces_of(heads.queries, LATENT_HEADS) * max(1, len(partials) // len(absorbed))
    listed = np.zeros((0, 0), np.int64) if selected is None else selected
    program.add(
        f"{place.encoding}_attend_latent", pieces, absorbed, heads.rank, *place[1:], listed, scale, partials, out
    )
    if len(partials):
        seen, by_token = (
            (place.positions, NO_WINDOW, listed.shape[1] or NO_WINDOW),
            out.reshape(len(place.positions), -1),
        )
        program.add("merge_spans", len(out), partials, heads.queries, heads.rank, *seen, out.shape[1], by_token)
    quantize(program, out, heads.rank)


def expand(program: Program, up: Matrix, latents: Floats2D, heads: LatentHeads, out: Floats2D) -> None:
    """From each head's attended latent to its value, into activations. A head's value rows are its last in `up`."""
    pieces, skipped = pieces_of(len(out), TOKEN_BLOCK) * heads.queries, up.rows // heads.queries - heads.value
    program.add("by_head", pieces, np.array(up.describe()), latents, skipped, heads.value, out)
    quantize(program, out, heads.queries * heads.value)


def append_index(program: Program, keys: Floats2D, dim: int, place: KVPlace) -> None:
    program.add(f"{place.encoding}_append_index", len(keys), keys, dim, *place[1:])


class Selection:
    """Each token's best `count` positions, in order. A token with no more than that has nothing listed."""

    def __init__(self, tokens: int, count: int) -> None:
        self.positions = zeros((tokens, count), np.int64)
        self._heaps = zeros((tokens * pieces_of(_INDEX_PIECES, tokens), count), np.int64)

    def choose(self, program: Program, queries: Floats2D, weights: Floats2D, heads: Heads, place: KVPlace) -> None:
        scoring = (queries, weights, heads.queries, heads.dim, *place[1:])
        program.add(f"{place.encoding}_score_positions", len(self._heaps), *scoring, self._heaps)
        program.add("select_positions", len(queries), self._heaps, place.positions, self.positions)
