"""A sandwich norm, as in Gemma: sublayers' outputs are summed and normalised before they join the residual."""

from typing import NamedTuple

from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Sublayer
from colibri_kernels.ops import Buffer, OpList, dense


class Sandwich(NamedTuple):
    sublayers: list[Sublayer]
    norm: RmsNorm
    total_scale: float = 1.0  # multiplies the whole of `total` afterwards

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        # Named after the buffer that it is added to, so that nested sandwiches each have their own.
        inner = ops.buffer(f"sum for {total.name}", total.width)
        ops.add(dense.Clear(inner))
        for sublayer in self.sublayers:
            sublayer.record(ops, residual, 1.0, inner)
        self.norm.record_in_place(ops, inner)
        ops.add(dense.AddScaled(inner, scale, total))
        if self.total_scale != 1:
            ops.add(dense.Copy(total, total.width, total, scale=self.total_scale))
