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
