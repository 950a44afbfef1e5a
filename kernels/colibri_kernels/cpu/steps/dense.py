"""The steps of the dense ops. Each function adds its steps to a program, and says how they split into work items."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import (
    PANEL,
    TOKEN_BLOCK,
    Bytes1D,
    Floats1D,
    Floats2D,
    Ints1D,
    ceil_div,
    padded,
)
from colibri_kernels.cpu.library import load_library
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import Activation, Weight
from colibri_kernels.quant.encodings import encoding_named

NO_ROWS: Floats2D = np.zeros((0, 0), np.float32)  # what a kernel gets for an input that its op lacks


class Matrix(NamedTuple):
    """A view of a weight matrix in memory. Whoever makes one keeps that memory mapped while programs use it."""

    encoding: str
    address: int
    rows: int
    columns: int
    scales: int = 0  # their address, where the encoding keeps them apart
    tensor_scale: int = 0
    denominator: int = 0

    @classmethod
    def of(cls, weight: Weight, base: int = 0) -> "Matrix":
        """`base` is the address that the weight's offsets count from."""
        encoding, address, rows, columns, *apart = weight.moved(lambda offset: base + offset)
        return cls(encoding, address, rows, columns, *(each or 0 for each in apart))

    def function(self, name: str) -> int:
        encoding = encoding_named(self.encoding)
        return load_library(encoding.library).addresses[f"{encoding.kernels}_{name}"]

    def describe(self) -> list[int]:
        """Return the descriptor that kernels take. `common/layout.py` lists its fields."""
        routines = [self.function("product"), self.function("row")]
        encoding = encoding_named(self.encoding)
        sharing = [encoding.scale_rows, encoding.group or self.columns]
        tensor_scale = [self.tensor_scale, encoding.tensor_scale_power, self.denominator, int(encoding.has_denominator)]
        return [*routines, self.address, self.scales, self.rows, self.columns, *sharing, *tensor_scale]


def embed(program: Program, table: Matrix, token_ids: Ints1D, scale: float, out: Floats2D) -> None:
    program.add("embed", len(out), np.array(table.describe()), token_ids, scale, out)


def rms_norm(program: Program, x: Floats2D, row_indices: Ints1D, weight: Floats1D, eps: float, out: Floats2D) -> None:
    """Normalise the rows of `x` that `row_indices` lists. `out` gets rows of activations."""
    program.add("rms_norm", len(row_indices), x, row_indices, weight, eps, out)


def norm_slices(program: Program, x: Floats2D, first: int, columns: int, weight: Floats1D, eps: float) -> None:
    """Normalise `columns` columns of each row in place, in slices as wide as `weight`."""
    program.add("norm_slices", len(x), x, first, columns // len(weight), weight, eps)


def layer_norm(program: Program, x: Floats2D, weight: Floats1D, bias: Floats1D, eps: float) -> None:
    program.add("layer_norm", len(x), x, weight, bias, eps)


def linear(program: Program, matrices: Sequence[Matrix], activations: Floats2D, out: Floats2D) -> None:
    """The products lie side by side in `out`, each padded to whole panels."""
    width = sum(padded(matrix.rows) for matrix in matrices)
    if out.shape != (len(activations), width):
        raise ValueError(f"the products need {len(activations)} rows of {width} values, not {out.shape}")
    described = np.array([matrix.describe() for matrix in matrices], np.int64)
    program.add("linear", ceil_div(len(out), TOKEN_BLOCK) * width // PANEL, described, activations, out)


def grouped_linear(program: Program, matrix: Matrix, x: Floats2D, parts: Floats2D, out: Floats2D) -> None:
    """`parts` is scratch: a row of activations for each group of each token."""
    items = ceil_div(len(out), TOKEN_BLOCK) * out.shape[1] // PANEL
    program.add("split_rows", len(parts), x, matrix.columns, parts, library="compressed")
    program.add("grouped_linear", items, np.array(matrix.describe()), parts, out, library="compressed")


def gate(program: Program, gate_and_up: Floats2D, columns: int, activation: Activation, out: Floats2D) -> None:
    program.add("gate_rows", len(out), gate_and_up, columns, np.array(activation, np.float32), out)


def activate(program: Program, x: Floats2D, columns: int, activation: Activation, out: Floats2D) -> None:
    program.add("activate_rows", len(out), x, columns, np.array(activation, np.float32), out, library="images")


def replace_rows(program: Program, sources: Ints1D, columns: int, x: Floats2D) -> None:
    program.add("replace_rows", len(x), sources, columns, x, library="images")


def apply_gate(program: Program, x: Floats2D, gates: Floats2D, columns: Ints1D, is_silu: bool) -> None:
    program.add("apply_gate", len(x), x, gates, columns, int(is_silu))


def gather(program: Program, x: Floats2D, columns: Ints1D, out: Floats2D) -> None:
    program.add("gather_columns", len(x), x, columns, out)


def quantize(program: Program, activations: Floats2D, columns: int) -> None:
    """Fill in the int8 part of rows of activations, from their float32 part."""
    program.add("quantize_rows", len(activations), activations, columns)


def copy(program: Program, x: Floats2D, columns: int, out: Floats2D, first: int = 0, scale: float = 1.0) -> None:
    program.add("copy_columns", len(x), x, columns, scale, out, first)


def clear(program: Program, x: Floats2D) -> None:
    program.add("clear", len(x), x)


def soft_cap(program: Program, x: Floats2D, cap: float) -> None:
    program.add("soft_cap", len(x), x, cap)


def add_bias(program: Program, bias: Floats1D, x: Floats2D) -> None:
    """`bias` is padded like a row of `x`."""
    program.add("add_bias", len(x), bias, x)


def add_scaled(program: Program, x: Floats2D, scale: float, total: Floats2D) -> None:
    program.add("add_scaled", len(x), x, scale, total)


def encode(program: Program, encoding: str, values: Floats2D, importance: Floats1D, out: Bytes1D) -> None:
    """Quantise weights that are padded to whole tiles. `importance` says how much each column's errors count."""
    chosen = encoding_named(encoding)
    is_padded = values.shape == (padded(len(values)), padded(len(importance))) == (len(values), len(importance))
    if not is_padded or out.size != chosen.nbytes(values.shape):
        raise ValueError(f"{values.shape} values don't fill {out.size} bytes of {encoding}")
    program.add(f"{chosen.kernels}_encode", len(values) // PANEL, values, importance, out, library=chosen.library)
