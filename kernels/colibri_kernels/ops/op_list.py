"""Recording the ops of one forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from colibri_kernels.common.layout import Ints1D, activation_width, padded
from colibri_kernels.ops.dense import Gather, Matmul
from colibri_kernels.ops.operands import Buffer, Weight

Op = tuple[object, ...]  # one of the named tuples in this package's other modules
Stage = Literal["attention", "other"]  # where an op's time is counted


class OpList:
    """The ops of a pass over `tokens` tokens, of which `outputs` want logits.

    Ops name no token id, position, KV block or state. Those are the pass's inputs, and change each time that it runs.
    """

    def __init__(self, tokens: int, outputs: int, has_images: bool = False) -> None:
        self.tokens = tokens
        self.outputs = outputs
        self.has_images = has_images
        self.ops: list[tuple[Op, Stage]] = []
        self._stage: Stage = "other"
        self._written: set[Buffer] = set()

    def add(self, op: Op) -> None:
        self.ops.append((op, self._stage))

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        outer = self._stage
        self._stage = stage
        yield
        self._stage = outer

    def buffer(self, name: str, width: int, rows_per_token: int = 1) -> Buffer:
        return Buffer(name, self.tokens * rows_per_token, width)

    def activations(self, name: str, columns: int, rows_per_token: int = 1) -> Buffer:
        """A buffer that a weight can multiply. Its name has its columns, since its padding must stay zero."""
        return self.buffer(f"{name} of {columns}", activation_width(columns), rows_per_token)

    def matmul(self, name: str, weights: Sequence[Weight], x: Buffer) -> Buffer:
        """Add a `Matmul`, and return its output."""
        out = Buffer(name, x.rows, sum(padded(weight.rows) for weight in weights))
        self.add(Matmul(weights, x, out))
        return out

    def gather(self, name: str, x: Buffer, columns: Ints1D) -> Buffer:
        """Add a `Gather`, and return its output."""
        out = Buffer(f"{name} of {len(columns)}", x.rows, padded(len(columns)))
        self.add(Gather(x, columns, out))
        return out

    def is_first_use(self, buffer: Buffer) -> bool:
        """For a table that many layers read, and that only the first needs to compute."""
        is_first = buffer not in self._written
        self._written.add(buffer)
        return is_first
