"""The steps of attention to compressed state."""

import numpy as np

from colibri_kernels.common.layout import LANES, Floats1D, Floats2D, Ints1D, Ints2D, ceil_div
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.attention import KVLocation, item_heads_for
from colibri_kernels.cpu.steps.dense import quantize
from colibri_kernels.cpu.steps.recurrent import StateLocation
from colibri_kernels.ops.attention import Heads

_LIBRARY = "compressed"


def compress(
    program: Program,
    x: Floats2D,
    dim: int,
    biases: Floats2D,
    overlaps: bool,
    positions: Ints1D,
    state: StateLocation,
    out: Floats2D,
) -> None:
    arguments = (x, dim, biases, int(overlaps), positions, *state, out)
    program.add("compress", out.shape[1] // LANES, *arguments, library=_LIBRARY)


def pool_rows(program: Program, biases: Floats2D, values: KVLocation, gates_offset: int, out: Floats2D) -> None:
    arguments = (biases, *values.arguments, gates_offset, out)
    program.add(f"{values.encoding}_pool_rows", len(out), *arguments, library=_LIBRARY)


def append(program: Program, x: Floats2D, dim: int, ratio: int, location: KVLocation) -> None:
    arguments = (x, dim, ratio, *location.arguments)
    program.add(f"{location.encoding}_append_compressed", len(x), *arguments, library=_LIBRARY)


def attend(
    program: Program,
    queries: Floats2D,
    heads: Heads,
    recent: KVLocation,
    window: int,
    compressed_offset: int,
    ratio: int,
    selected: Ints2D | None,
    sinks: Floats1D,
    scale: float,
    out: Floats2D,
) -> None:
    """Its heads are so many that even one token makes enough work items, so it has no split-KV form."""
    item_heads = item_heads_for(len(queries))
    listed = np.zeros((0, 0), np.int64) if selected is None else selected
    program.add(
        f"{recent.encoding}_attend_compressed",
        len(queries) * ceil_div(heads.queries, item_heads),
        *(queries, heads.queries, item_heads, heads.dim),
        *(*recent.arguments, window, compressed_offset, ratio, listed),
        *(sinks, scale, out),
        library=_LIBRARY,
    )
    quantize(program, out, heads.queries * heads.dim)
