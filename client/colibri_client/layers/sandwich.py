"""A sandwich norm, as in Gemma: sublayers' outputs are summed and normalised before they join the residual."""

from typing import NamedTuple

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Sublayer
from colibri_client.runtime.batch import Batch
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D


class Sandwich(NamedTuple):
    sublayers: list[Sublayer]
    norm: RmsNorm
    total_scale: float = 1.0  # multiplies the whole of `total` afterwards

    def record(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        # Named after the array that it is added to, so that nested sandwiches each have their own.
        inner = batch.buffer(f"sum for {total.ctypes.data}", total.shape[1])
        ops.clear(batch.program, inner)
        for sublayer in self.sublayers:
            sublayer.record(batch, residual, 1.0, inner)
        self.norm.record_in_place(batch, inner)
        ops.add_scaled(batch.program, inner, scale, total)
        if self.total_scale != 1:
            ops.copy(batch.program, total, total.shape[1], total, scale=self.total_scale)
