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
    """Causal attention, in which every query stands at the last position of its sequence."""
    no_rope = zeros((len(qkv), 0))
    append(program, qkv, no_rope, heads, location)
    at_the_end = location._replace(positions=last_positions)
    attend(program, qkv, heads, at_the_end, NO_WINDOW, scale, partials_for(0, 0, heads.dim), out)


def gelu(program: Program, x: Floats2D, columns: int, out: Floats2D) -> None:
    program.add("gelu", len(x), x, columns, out, library="gelu")
