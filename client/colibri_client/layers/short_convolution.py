"""Inkling's short convolution: a causal convolution of each column, added to that column."""

import numpy as np

from colibri_client.layers.delta_net import taps_by_vector
from colibri_client.layers.parts import Layer
from colibri_kernels.common.layout import Floats2D, padded
from colibri_kernels.ops import Buffer, OpList, recurrent


def _stored_taps(layer: Layer, name: str, width: int, count: int) -> Floats2D:
    """A row for each column, the oldest tap first. A checkpoint has a dynamic convolution's the other way round."""
    if layer.has_tensor(f"{name}.static_w"):
        return layer.tensor(f"{name}.static_w", count, width)[::-1].T
    return layer.tensor(f"{name}.weight", width, 1, count).reshape(width, count)


class ShortConvolution:
    def __init__(self, layer: Layer, name: str, width: int, taps: int, passes: int, dynamic_heads: int = 0) -> None:
        """Each of its layer's `passes` has its own state. If it is dynamic, a token adds taps for each of its heads.

        The caller multiplies its output by `gain`.
        """
        self.gain = ((2 if dynamic_heads else 1) * taps + 1) ** -0.5
        self.matrices = [layer.matrix(f"{name}.weight_proj", dynamic_heads * taps)] if dynamic_heads else []
        itself = np.eye(taps, dtype=np.float32)[-1]
        self._taps = taps_by_vector(_stored_taps(layer, name, width, taps) + itself)
        self._width = padded(width)
        self._states = [layer.parts.kv.reserve_recurrent((taps - 1) * self._width) for _ in range(passes)]
        if dynamic_heads:
            by_head = self._width + np.arange(dynamic_heads * taps, dtype=np.float32).reshape(-1, taps)[:, ::-1]
            self._tap_columns = taps_by_vector(by_head.repeat(width // dynamic_heads, axis=0)).astype(np.int64).ravel()

    def record(self, ops: OpList, x: Buffer, visit: int) -> Buffer:
        """`x` has its columns, and then the products of `matrices`."""
        token_taps = ops.gather("token's taps", x, self._tap_columns) if self.matrices else None
        out = ops.buffer("convolved", self._width)
        with ops.stage("attention"):
            ops.add(recurrent.ShortConvolution(x, self._taps, token_taps, self._states[visit], out))
        return out
