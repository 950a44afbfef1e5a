"""The ops of hyper-connections, where the residual is several streams that lie side by side with no padding."""

from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops.operands import Buffer


class NormStreams(NamedTuple):
    """An RMS norm of each stream apart. `out` gets activations: of every token, or only of those that want logits."""

    x: Buffer
    streams: int
    weight: Floats1D  # of all streams
    eps: float
    out: Buffer
    only_outputs: bool = False


class Silu(NamedTuple):
    """`out` gets activations: the SiLU of x / divisor, for the first `columns` columns."""

    x: Buffer
    columns: int
    divisor: float
    out: Buffer


class MixStreams(NamedTuple):
    """`out` gets activations: the mean over streams of sigmoid(gates) * x."""

    x: Buffer
    gates: Buffer
    streams: int
    dim: int
    out: Buffer


class AddToStreams(NamedTuple):
    """Each stream of `total` gains x * 2 * sigmoid(gate / streams). Its gate is a column of `gates`, from `first`."""

    x: Buffer
    gates: Buffer
    first: int
    streams: int
    dim: int
    total: Buffer


class GateByScore(NamedTuple):
    """Each stream of `out` is the values times the sigmoid of the signed square root of its query . key / sqrt(dim)."""

    queries: Buffer
    keys: Buffer  # as wide as the queries
    values: Buffer  # of one stream's width
    streams: int
    dim: int
    out: Buffer


class GateStreams(NamedTuple):
    """In place, from logits to the gates of mHC. Each logit is first scaled, and gets its bias.

    A row has a gate for each stream as an input. If there are more biases than that, it goes on with one for each
    stream as an output, and a matrix that mixes them, which Sinkhorn's iterations make doubly stochastic.
    """

    x: Buffer
    streams: int
    scales: Floats1D
    biases: Floats1D
    iterations: int
    eps: float


class SumStreams(NamedTuple):
    """`out` gets the sum over streams of gate * x. The gates are the first columns of `gates`."""

    x: Buffer
    gates: Buffer
    streams: int
    dim: int
    out: Buffer


class RemixStreams(NamedTuple):
    """Each stream of `total` becomes its output gate times `x`, plus its column of the matrix times the streams."""

    x: Buffer
    gates: Buffer  # from `GateStreams`
    streams: int
    dim: int
    total: Buffer
