"""The ops of attention residuals, where a sublayer attends to what earlier blocks of layers made of its own token."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops.operands import Buffer


class AttendToBlocks(NamedTuple):
    """`out` gets the mean of the first `used` blocks, weighted by a softmax of their products with the query."""

    blocks: Buffer  # side by side, each as wide as `out`
    used: int
    query: Floats1D  # as wide too
    scale: float
    out: Buffer


class GateMessage(NamedTuple):
    """out = (1 - tanh(forget)) * x + tanh(gain) * message"""

    x: Buffer
    message: Buffer
    gates: Buffer  # forget and then gain, each as wide as `x`
    out: Buffer
