"""The launches of the dense ops."""

import numpy as np

from colibri_kernels.common.layout import ceil_div, padded
from colibri_kernels.cuda.abi import COPY_WORDS, WARP, Launch
from colibri_kernels.cuda.launches.products import Part, Rows, decode_rows, product, rows_of, side_by_side
from colibri_kernels.cuda.tuning import ROW_THREADS
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import Activation, dense


def by_column(kernel: str, rows: int, columns: int, *arguments: int | float, library: str = "core") -> Launch:
    """A thread for each column of each row."""
    return Launch(kernel, (rows, ceil_div(columns, ROW_THREADS), 1), ROW_THREADS, arguments, library)


def transfer(source: int, target: int, nbytes: int) -> Launch:
    """Copy whole 32-bit words, between the card and page-locked RAM."""
    words = nbytes // 4
    return Launch("copy_words", (ceil_div(words, COPY_WORDS * ROW_THREADS), 1, 1), ROW_THREADS, (source, target, words))


def activation_of(space: Workspace, activation: Activation) -> int:
    return space.constant(np.array(activation, np.float32))


def embed(space: Workspace, op: dense.Embed) -> list[Launch]:
    return [decode_rows(space, op.table, space.token_ids, op.out.rows, op.scale, rows_of(space, op.out))]


def rms_norm(space: Workspace, op: dense.RmsNorm) -> list[Launch]:
    rows = space.output_rows if op.only_outputs else space.rows
    norm = (space.constant(op.weight), len(op.weight), op.eps)
    arguments = (*rows_of(space, op.x), rows, *norm, *rows_of(space, op.out))
    return [Launch("rms_norm", (op.out.rows, 1, 1), ROW_THREADS, arguments)]


def rms_norm_in_place(space: Workspace, op: dense.RmsNormInPlace) -> list[Launch]:
    arguments = (space.address(op.x) + 4 * op.first, op.x.width, space.constant(op.weight), len(op.weight), op.eps)
    return [Launch("norm_slices", (op.x.rows, op.slices, 1), WARP, arguments)]


def layer_norm(space: Workspace, op: dense.LayerNormInPlace) -> list[Launch]:
    arguments = (*rows_of(space, op.x), space.constant(op.weight), space.constant(op.bias), len(op.weight), op.eps)
    return [Launch("layer_norm", (op.x.rows, 1, 1), WARP, arguments)]


def matmul(space: Workspace, op: dense.Matmul) -> list[Launch]:
    parts = side_by_side([space.on_card(weight) for weight in op.weights])
    return product(space, parts, op.x.rows, rows_of(space, op.x), rows_of(space, op.out))


def matmul_add(space: Workspace, op: dense.MatmulAdd) -> list[Launch]:
    parts = side_by_side([space.on_card(op.weight)])
    return product(space, parts, op.x.rows, rows_of(space, op.x), rows_of(space, op.total), op.scale)


def grouped_matmul(space: Workspace, op: dense.GroupedMatmul) -> list[Launch]:
    weight = space.on_card(op.weight)
    x = rows_of(space, op.parts)
    arguments = (*rows_of(space, op.x), op.groups, weight.columns, *x)
    splitting = by_column("split_rows", op.parts.rows, padded(weight.columns), *arguments)
    rows = weight.rows // op.groups
    parts = [Part(weight, group * rows, rows, rows, group * x.width, group * rows) for group in range(op.groups)]
    by_token = Rows(x.address, op.groups * x.width)
    return [splitting, *product(space, parts, op.x.rows, by_token, rows_of(space, op.out))]


def gate(space: Workspace, op: dense.Gate) -> list[Launch]:
    arguments = (
        space.address(op.gate_and_up),
        op.columns,
        activation_of(space, op.activation),
        *rows_of(space, op.out),
    )
    return [by_column("gate_rows", op.out.rows, padded(op.columns), *arguments)]


def activate(space: Workspace, op: dense.Activate) -> list[Launch]:
    arguments = (*rows_of(space, op.x), op.columns, activation_of(space, op.activation), *rows_of(space, op.out))
    return [by_column("activate_rows", op.out.rows, padded(op.columns), *arguments)]


def apply_gate(space: Workspace, op: dense.ApplyGate) -> list[Launch]:
    gates = (*rows_of(space, op.gates), space.constant(op.columns), len(op.columns), int(op.is_silu))
    return [by_column("apply_gate", op.x.rows, padded(len(op.columns)), *rows_of(space, op.x), *gates)]


def gather(space: Workspace, op: dense.Gather) -> list[Launch]:
    arguments = (*rows_of(space, op.x), space.constant(op.columns), len(op.columns), *rows_of(space, op.out))
    return [by_column("gather_columns", op.x.rows, len(op.columns), *arguments)]


def quantize(space: Workspace, op: dense.Quantize) -> list[Launch]:
    return [by_column("quantize_rows", op.x.rows, padded(op.columns), *rows_of(space, op.x), op.columns)]


def copy(space: Workspace, op: dense.Copy) -> list[Launch]:
    out = (space.address(op.out) + 4 * op.first, op.out.width)
    return [by_column("copy_columns", op.x.rows, op.columns, *rows_of(space, op.x), op.columns, op.scale, *out)]


def clear(space: Workspace, op: dense.Clear) -> list[Launch]:
    return [by_column("clear", op.x.rows, op.x.width, *rows_of(space, op.x))]


def soft_cap(space: Workspace, op: dense.SoftCap) -> list[Launch]:
    return [by_column("soft_cap", op.x.rows, op.x.width, *rows_of(space, op.x), op.cap)]


def add_bias(space: Workspace, op: dense.AddBias) -> list[Launch]:
    return [by_column("add_bias", op.x.rows, op.x.width, space.constant(op.bias), *rows_of(space, op.x))]


def add_scaled(space: Workspace, op: dense.AddScaled) -> list[Launch]:
    arguments = (*rows_of(space, op.x), op.scale, *rows_of(space, op.total))
    return [by_column("add_scaled", op.x.rows, op.total.width, *arguments)]
