"""The steps of an encoder's own ops."""

from colibri_kernels.common.layout import Floats2D, Ints1D, zeros
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.attention import KVLocation, append, attend, partials_for
from colibri_kernels.ops.attention import NO_WINDOW, Heads


def attend_bidirectional(
    program: Program,
    qkv: Floats2D,
    heads: Heads,
    location: KVLocation,
    last_positions: Ints1D,
    scale: float,
    out: Floats2D,
) -> None:
    no_rope = zeros((len(qkv), 0))
    append(program, qkv, no_rope, heads, location)
    no_partials = partials_for(0, 0, heads.dim)
    attend(program, qkv, heads, location, NO_WINDOW, scale, no_partials, out, last_positions=last_positions)


def gelu(program: Program, x: Floats2D, columns: int, out: Floats2D) -> None:
    program.add("gelu", len(x), x, columns, out, library="gelu")
