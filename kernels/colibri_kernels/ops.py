"""The dense operations. Each adds its steps to a program, and says how they split into pieces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibri_kernels.compiled import load_kernels
from colibri_kernels.encodings import encoding_named
from colibri_kernels.layout import (
    PANEL,
    TOKEN_BLOCK,
    Bytes1D,
    Floats1D,
    Floats2D,
    Ints1D,
    padded,
    pieces_of,
)
from colibri_kernels.program import Program


class Matrix(NamedTuple):
    """Weights where they lie. Whoever makes one keeps that memory mapped while programs use it."""

    encoding: str
    address: int
    rows: int
    columns: int

    def function(self, name: str) -> int:
        return load_kernels().addresses[f"{encoding_named(self.encoding).kernels}_{name}"]

    def describe(self) -> tuple[int, int, int, int]:
        return self.function("product"), self.address, self.rows, self.columns


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int


class KVPlace(NamedTuple):
    """Where one layer keeps the keys and values of a batch's tokens."""

    encoding: str  # "f16" or "f32"
    tables: Ints1D  # for each token, the address of its sequence's list of block addresses
    positions: Ints1D
    layer_offset: int  # in bytes, inside each block


def embed(program: Program, table: Matrix, token_ids: Ints1D, scale: float, out: Floats2D) -> None:
    program.add("embed", len(out), table.function("row"), table.address, table.columns, token_ids, scale, out)


def rms_norm(program: Program, x: Floats2D, picks: Ints1D, weight: Floats1D, eps: float, out: Floats2D) -> None:
    """Normalise the rows of `x` that `picks` lists, into activations."""
    program.add("rms_norm", len(picks), x, picks, weight, eps, out)


def norm_slices(program: Program, x: Floats2D, first: int, columns: int, weight: Floats1D, eps: float) -> None:
    """Normalise `columns` columns of each row in place, in slices as wide as `weight`."""
    program.add("norm_slices", len(x), x, first, columns // len(weight), weight, eps)


def linear(program: Program, matrices: Sequence[Matrix], activations: Floats2D, out: Floats2D) -> None:
    """The products lie side by side in `out`, each padded to whole panels."""
    width = sum(padded(matrix.rows) for matrix in matrices)
    if out.shape != (len(activations), width):
        raise ValueError(f"the products need {len(activations)} rows of {width} values, not {out.shape}")
    described = np.array([matrix.describe() for matrix in matrices], np.int64)
    program.add("linear", pieces_of(len(out), TOKEN_BLOCK) * width // PANEL, described, activations, out)


def add_scaled(program: Program, x: Floats2D, scale: float, total: Floats2D) -> None:
    program.add("add_scaled", len(x), x, scale, total)


def rotations(program: Program, positions: Ints1D, frequencies: Floats1D, out: Floats2D) -> None:
    """Each token's RoPE cosines, then its sines."""
    program.add("rotations", len(positions), positions, frequencies, out)


def attention(
    program: Program, qkv: Floats2D, turns: Floats2D, heads: Heads, place: KVPlace, scale: float, out: Floats2D
) -> None:
    """Rotate queries and keys by `turns`, append to the KV cache, and attend causally, into activations."""
    pieces = heads.kv * len(qkv)
    program.add(f"{place.encoding}_append", pieces, qkv, turns, *heads, *place[1:])
    program.add(f"{place.encoding}_attend", pieces, qkv, *heads, *place[1:], scale, out)
    program.add("quantize_rows", len(out), out, heads.queries * heads.dim)


def encode(program: Program, encoding: str, values: Floats2D, out: Bytes1D) -> None:
    """Quantise weights that are padded to whole tiles."""
    chosen = encoding_named(encoding)
    if values.shape != tuple(map(padded, values.shape)) or out.size != chosen.nbytes(values.shape):
        raise ValueError(f"{values.shape} values don't fill {out.size} bytes of {encoding}")
    program.add(f"{chosen.kernels}_encode", len(values) // PANEL, values, out)
