"""Ops that treat each token alone. docs/arithmetic.md gives the order of their sums."""

from collections.abc import Sequence
from typing import NamedTuple

from colibri_kernels.common.layout import Floats1D, Ints1D, activation_width
from colibri_kernels.ops.operands import Activation, Buffer, Weight


class Embed(NamedTuple):
    """Each token's row of the table, times `scale`."""

    table: Weight
    scale: float
    out: Buffer


class PlaceImages(NamedTuple):
    """The first `columns` of each image token's row become its embedding. Other rows stay."""

    x: Buffer
    columns: int


class RmsNorm(NamedTuple):
    """`out` gets activations: of every token, or only of those that want logits."""

    x: Buffer
    weight: Floats1D
    eps: float
    out: Buffer
    only_outputs: bool = False


class RmsNormInPlace(NamedTuple):
    """Normalise `slices` runs of columns apart, each as wide as `weight`, from column `first`."""

    x: Buffer
    first: int
    slices: int
    weight: Floats1D
    eps: float


class LayerNormInPlace(NamedTuple):
    x: Buffer
    weight: Floats1D
    bias: Floats1D
    eps: float


class Matmul(NamedTuple):
    """Multiply activations by each weight. The products lie side by side in `out`, each padded to whole panels."""

    weights: Sequence[Weight]
    x: Buffer
    out: Buffer


class MatmulAdd(NamedTuple):
    """total += scale * (activations times the weight)"""

    weight: Weight
    x: Buffer
    scale: float
    total: Buffer


class GroupedMatmul(NamedTuple):
    """Cut the columns of `x`, and the rows of the weight, into as many groups. Each group is a product of its own."""

    weight: Weight
    x: Buffer  # only float32 values
    groups: int
    out: Buffer

    @property
    def parts(self) -> Buffer:
        """Scratch: a row of activations for each group of each token."""
        columns = self.weight.columns
        return Buffer(f"groups of {columns}", self.x.rows * self.groups, activation_width(columns))


class Gate(NamedTuple):
    """`out` gets activations: activation(gate) * up, where each of the two has `columns` columns."""

    gate_and_up: Buffer
    columns: int
    activation: Activation
    out: Buffer


class Activate(NamedTuple):
    """As `Gate`, where up is 1."""

    x: Buffer
    columns: int
    activation: Activation
    out: Buffer


class ApplyGate(NamedTuple):
    """In place, on activations: multiply each column by the sigmoid, or the SiLU, of a column of `gates`."""

    x: Buffer
    gates: Buffer
    columns: Ints1D  # of `gates`, one for each of `x`
    is_silu: bool


class Quantize(NamedTuple):
    """Fill in the int8 part of activations from their float32 part."""

    x: Buffer
    columns: int


class Copy(NamedTuple):
    """The first `columns` columns of `x`, times `scale`, go to `out` from column `first` on."""

    x: Buffer
    columns: int
    out: Buffer
    first: int = 0
    scale: float = 1.0


class Gather(NamedTuple):
    """`out` gets these columns of `x`, in this order."""

    x: Buffer
    columns: Ints1D
    out: Buffer


class Clear(NamedTuple):
    x: Buffer


class SoftCap(NamedTuple):
    """x = cap * tanh(x / cap)"""

    x: Buffer
    cap: float


class AddBias(NamedTuple):
    bias: Floats1D  # padded like a row of `x`
    x: Buffer


class AddScaled(NamedTuple):
    """total += scale * x"""

    x: Buffer
    scale: float
    total: Buffer
