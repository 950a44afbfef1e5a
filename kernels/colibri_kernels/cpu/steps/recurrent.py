"""The steps of a gated DeltaNet."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops.recurrent import DeltaHeads

_LIBRARY = "recurrent"


class StateLocation(NamedTuple):
    """Where one op keeps the recurrent state of a batch's tokens."""

    sources: Ints1D  # for each token, the address of the state before it
    targets: Ints1D  # and after it
    offset: int  # in bytes, inside each of those


def convolve(program: Program, x: Floats2D, taps: Floats2D, state: StateLocation, out: Floats2D) -> None:
    program.add("convolve", len(taps), x, taps, *state, out, library=_LIBRARY)


def delta_gates(program: Program, x: Floats2D, rates: Floats1D, biases: Floats1D) -> None:
    program.add("delta_gates", len(x), x, rates, biases, library=_LIBRARY)


def delta_rule(
    program: Program,
    qkv: Floats2D,
    gates: Floats2D,
    heads: DeltaHeads,
    key_heads: Ints1D,
    state: StateLocation,
    out: Floats2D,
) -> None:
    sizes = (heads.key_width, heads.key_dim, heads.value_dim)
    program.add("delta_rule", heads.strips, qkv, gates, key_heads, *sizes, *state, out, library=_LIBRARY)
