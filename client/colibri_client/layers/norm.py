"""RMS normalisation."""

from typing import NamedTuple, Protocol

import numpy as np

from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops import Buffer, OpList, dense


class InputNorm(Protocol):
    """What makes a sublayer's input, or the head's, of the residual."""

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        """Take every token's row, or only those that want logits, and return activations."""


class RmsNorm(NamedTuple):
    weight: Floats1D
    eps: float

    def plus(self, offset: float) -> "RmsNorm":
        return self._replace(weight=self.weight + np.float32(offset)) if offset else self

    def record(self, ops: OpList, x: Buffer, only_outputs: bool = False, into: str = "normed") -> Buffer:
        normed = ops.activations(into, len(self.weight))
        if only_outputs:
            normed = normed._replace(rows=ops.outputs)
        ops.add(dense.RmsNorm(x, self.weight, self.eps, normed, only_outputs))
        return normed

    def record_in_place(self, ops: OpList, x: Buffer, first: int = 0, slices: int = 1) -> None:
        ops.add(dense.RmsNormInPlace(x, first, slices, self.weight, self.eps))


def unweighted_norm(width: int, eps: float) -> RmsNorm:
    return RmsNorm(np.ones(width, np.float32), eps)
