"""Launches of the kernels that each encoding has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import ceil_div, padded
from colibri_kernels.cuda import tuning
from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import Buffer, Weight
from colibri_kernels.quant.encodings import encoding_named


class Part(NamedTuple):
    """Some rows of a matrix, and where their inputs and results lie. `abi.py` describes the fields."""

    weight: Weight
    first_row: int
    rows: int
    written: int
    x_offset: int
    out_offset: int


class Rows(NamedTuple):
    address: int
    width: int


class WorkList(NamedTuple):
    """For experts: a list on the card of `items` work items, of which a launch takes those of one kind."""

    address: int
    items: int
    kind: int
    x_rows: int  # the address of a list of each assignment's row of the input, or 0 if it has a row of its own


def rows_of(space: Workspace, buffer: Buffer) -> Rows:
    return Rows(space.address(buffer), buffer.width)


def optional_rows(space: Workspace, buffer: Buffer | None) -> Rows:
    """Kernels take an address of 0 for an input that their op lacks."""
    return Rows(0, 0) if buffer is None else rows_of(space, buffer)


def side_by_side(weights: Sequence[Weight]) -> list[Part]:
    """Whole matrices, whose results follow one another."""
    parts = []
    offset = 0
    for weight in weights:
        parts.append(Part(weight, 0, weight.rows, padded(weight.rows), 0, offset))
        offset += padded(weight.rows)
    return parts


def tile_tokens(tokens: int) -> int:
    """How many tokens a block of threads multiplies, in a batch of this many."""
    return 1 if tokens <= tuning.VECTOR_MAX_TOKENS else tuning.MATRIX_TOKENS


def _kernel(space: Workspace, name: str, tokens: int) -> tuple[str, int]:
    """Its name, and the rows of its tile."""
    if tile_tokens(tokens) == 1:
        return "vector_product", tuning.VECTOR_ROWS
    encoding = encoding_named(name)
    uses_tensor_cores = space.has_tensor_cores and bool(encoding.block or encoding.tile_bytes)
    return "tensor_core_product" if uses_tensor_cores else "matrix_product", tuning.MATRIX_ROWS


def _describe(weight: Weight) -> list[int]:
    """A matrix's fields in a part."""
    encoding = encoding_named(weight.encoding)
    addresses = [weight.offset, weight.scales_offset or 0, weight.tensor_scale_offset or 0]
    denominator = [weight.denominator_offset or 0, int(encoding.has_denominator)]
    sharing = [encoding.scale_rows, encoding.group or weight.columns]
    return [*addresses, encoding.tensor_scale_power, *denominator, weight.columns, *sharing, weight.rows]


def product(
    space: Workspace,
    parts: Sequence[Part],
    tokens: int,
    x: Rows,
    out: Rows,
    gain: float | None = None,
    work: WorkList | None = None,
) -> list[Launch]:
    """One launch for each encoding among the parts. With a `gain`, the products times that are added to `out`."""
    launches = []
    for name in dict.fromkeys(part.weight.encoding for part in parts):
        encoding = encoding_named(name)
        alike = [part for part in parts if part.weight.encoding == name]
        table = np.array([[*_describe(part.weight), *part[1:]] for part in alike], np.int64)
        kernel, tile_rows = _kernel(space, name, tokens)
        listed = work or WorkList(0, ceil_div(tokens, tile_tokens(tokens)), 0, 0)
        blocks = (listed.items, ceil_div(max(part.written for part in alike), tile_rows), len(alike))
        inputs = (tokens, listed.address, listed.kind, *x, listed.x_rows)
        results = (*out, int(gain is not None), gain or 0.0)
        arguments = (space.constant(table), *inputs, *results)
        launches.append(Launch(kernel, blocks, tuning.PRODUCT_THREADS, arguments, encoding.kernels))
    return launches


def decode_rows(space: Workspace, weight: Weight, listed: int, count: int, gain: float, out: Rows) -> Launch:
    """`listed` is the address of the numbers of `count` rows."""
    encoding = encoding_named(weight.encoding)
    matrix = space.constant(np.array(_describe(space.on_card(weight)), np.int64))
    return Launch("decode_rows", (count, 1, 1), tuning.ROW_THREADS, (matrix, listed, gain, *out), encoding.kernels)
