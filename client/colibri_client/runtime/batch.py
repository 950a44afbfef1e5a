"""A forward pass of one size, recorded once and replayed with new tokens."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from colibri_client.runtime.kv import LayerRegion, Sequence
from colibri_kernels import ops
from colibri_kernels.common.layout import Floats2D, activation_width, padded, zeros
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import Matrix
from colibri_kernels.ops.attention import KVLocation, partials_for

T = TypeVar("T")


class Chunk(NamedTuple):
    """Tokens to append to a sequence. Logits are computed for the last `outputs` of them."""

    sequence: Sequence
    tokens: list[int]
    outputs: int


class Outputs(NamedTuple):
    """Where a recorded pass leaves its results."""

    logits: Floats2D  # padded
    states: Floats2D | None  # hidden states after the last norm, for an MTP head


class Batch:
    """The buffers and the program of one forward pass. Chunks of any lengths lie end to end, a row for each token."""

    def __init__(self, tokens: int, outputs: int, splits: int = 0) -> None:
        """If `splits` isn't 0, attention computes that many KV splits in parallel, and no token may lie past them."""
        self._splits = splits
        self.program = Program()
        self.size = tokens
        self.rows = np.arange(tokens)
        self.token_ids, self.positions, self.tables = (np.zeros(tokens, np.int64) for _ in range(3))
        self.output_rows = np.zeros(outputs, np.int64)
        self._shared: dict[Hashable, Any] = {}

    def fill(self, chunks: list[Chunk]) -> None:
        row = output = 0
        for sequence, tokens, outputs in chunks:
            end = row + len(tokens)
            self.token_ids[row:end] = tokens
            self.positions[row:end] = self.rows[: len(tokens)] + len(sequence.tokens)
            self.tables[row:end] = sequence.table.ctypes.data
            self.output_rows[output : output + outputs] = self.rows[end - outputs : end]
            row = end
            output = output + outputs

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the one value for `key`, made on first use. Layers run one after another, so they share scratch."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast("T", self._shared[key])

    @property
    def scratch_bytes(self) -> int:
        total = 0
        for value in self._shared.values():
            # A value is an array, or an object whose attributes may be arrays.
            parts = vars(value).values() if hasattr(value, "__dict__") else [value]
            total += sum(part.nbytes for part in parts if isinstance(part, np.ndarray))
        return total

    def buffer(self, name: str, width: int, rows_per_token: int = 1) -> Floats2D:
        return self.shared((name, width), lambda: zeros((self.size * rows_per_token, width)))

    def activations(self, name: str, columns: int) -> Floats2D:
        """A buffer whose rows can be multiplied by a matrix: float32 values, then their int8 groups."""
        return self.buffer(f"{name} of {columns}", activation_width(columns))

    def project(self, name: str, matrices: list[Matrix], activations: Floats2D) -> Floats2D:
        """Record the products with these matrices. They lie side by side, each padded to whole panels."""
        products = self.buffer(name, sum(padded(matrix.rows) for matrix in matrices))
        ops.linear(self.program, matrices, activations, products)
        return products

    def partials(self, heads: int, dim: int) -> Floats2D:
        return self.shared(("partials", heads, dim), lambda: partials_for(self._splits, self.size * heads, dim))

    def kv_location(self, region: LayerRegion) -> KVLocation:
        return KVLocation(region.encoding, self.tables, self.positions, region.offset)
