"""The steps of gated DeltaNets and short convolutions."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Floats2D, Ints1D
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.dense import NO_ROWS
from colibri_kernels.ops.recurrent import DeltaHeads

_LIBRARY = "recurrent"


class StateLocation(NamedTuple):
    """Where one op keeps the recurrent state of a batch's tokens."""

    sources: Ints1D  # for each token, the address of the state before it
    targets: Ints1D  # and after it
    offset: int  # in bytes, inside each of those


def convolve(program: Program, x: Floats2D, taps: Floats2D, state: StateLocation, out: Floats2D) -> None:
    program.add("convolve", len(taps), x, taps, NO_ROWS, 1, *state, out, library=_LIBRARY)


def short_convolution(
    program: Program, x: Floats2D, taps: Floats2D, token_taps: Floats2D, state: StateLocation, out: Floats2D
) -> None:
    program.add("convolve", len(taps), x, taps, token_taps, 0, *state, out, library=_LIBRARY)


def channel_decays(program: Program, x: Floats2D, rates: Floats1D, biases: Floats1D, bound: float) -> None:
    program.add("channel_decays", len(x), x, rates, biases, bound, library=_LIBRARY)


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
    decays: Floats2D = NO_ROWS,
) -> None:
    kernel = "channel_delta_rule" if len(decays) else "delta_rule"
    sizes = (heads.key_width, heads.key_dim, heads.value_dim)
    program.add(kernel, heads.strips, qkv, gates, decays, key_heads, *sizes, *state, out, library=_LIBRARY)
