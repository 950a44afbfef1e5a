from typing import NamedTuple

from colibri_client.batch import Batch
from colibri_kernels import ops
from colibri_kernels.layout import Floats1D, Floats2D, Ints1D


class RmsNorm(NamedTuple):
    weight: Floats1D
    eps: float

    def record(self, batch: Batch, x: Floats2D, rows: Ints1D) -> Floats2D:
        """The listed rows of `x`, as activations."""
        normed = batch.activations("normed", len(self.weight))[: len(rows)]
        ops.rms_norm(batch.program, x, rows, self.weight, self.eps, normed)
        return normed
