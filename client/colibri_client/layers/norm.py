from typing import NamedTuple

from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats1D, Floats2D, Ints1D


class RmsNorm(NamedTuple):
    weight: Floats1D
    eps: float

    def record(self, batch: Batch, x: Floats2D, rows: Ints1D | None = None, into: str = "normed") -> Floats2D:
        """Normalise the listed rows of `x`, or all of them, and return them as activations."""
        row_indices = batch.rows if rows is None else rows
        normed = batch.activations(into, len(self.weight))[: len(row_indices)]
        ops.rms_norm(batch.program, x, row_indices, self.weight, self.eps, normed)
        return normed

    def record_in_place(self, batch: Batch, x: Floats2D, first: int = 0, slices: int = 1) -> None:
        ops.norm_slices(batch.program, x, first, slices * len(self.weight), self.weight, self.eps)
