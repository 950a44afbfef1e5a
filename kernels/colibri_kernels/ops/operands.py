"""What ops read and write. A model's small vectors, such as a norm's weights, are plain NumPy arrays."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Buffer(NamedTuple):
    """Rows of float32 scratch, which start as zeros. Equal buffers are the same memory, so layers share by name.

    A buffer of activations holds each row twice, so that any weight can multiply it: as float32, then as int8 groups.
    """

    name: str
    rows: int
    width: int


class Weight(NamedTuple):
    """A matrix of the model. Its offsets count from the start of the model's dense weights, wherever those lie."""

    encoding: str
    offset: int
    rows: int
    columns: int
    scales_offset: int | None = None  # where the encoding keeps its scales apart
    tensor_scale_offset: int | None = None  # where it has one more scale, for the whole matrix
    denominator_offset: int | None = None  # where that scale is stored as a fraction

    def moved(self, move: Callable[[int], int]) -> "Weight":
        """The same matrix, with each of its offsets changed by `move`."""
        apart = (self.scales_offset, self.tensor_scale_offset, self.denominator_offset)
        moved = (None if offset is None else move(offset) for offset in apart)
        return Weight(self.encoding, move(self.offset), self.rows, self.columns, *moved)


class Table(NamedTuple):
    """A matrix that stays on disk. No op reads it: a pass is given the rows that it needs."""

    name: str
    encoding: str
    rows: int
    columns: int


class Activation(NamedTuple):
    """For a gate x: x * sigmoid(linear * x + cubic * x ** 3) * (up + up_offset)."""

    linear: float
    cubic: float
    limit: float = math.inf  # before that, the gate is clamped from above, and up from both sides
    up_offset: float = 0.0
    # If these aren't 0, it is sigmoid(x) times x and up, each under its soft cap.
    gate_cap: float = 0.0
    up_cap: float = 0.0


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
