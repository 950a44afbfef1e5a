"""Where the operands of one pass lie on one GPU."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from colibri_kernels.common.layout import KV_SPLIT
from colibri_kernels.ops import Buffer, Weight
from colibri_kernels.ops.attention import Selection
from colibri_kernels.ops.dataflow import Operand


class Memory(NamedTuple):
    """How a lowering gets memory on the card. Each function returns an address."""

    allocate: Callable[[int], int]  # so many bytes of zeros, for this pass alone
    constant: Callable[[np.ndarray[Any, Any]], int]  # a copy of the array, which nothing may write
    dense: Callable[[int], int]  # the dense tensor that has this offset


def context_for(end: int) -> int:
    """The context to lower for, if no token lies past `end`. It doubles, so that a pass is seldom lowered again."""
    return max(KV_SPLIT, 1 << (end - 1).bit_length())


class Workspace:
    """Operands lie as the CPU's do, so moving one is a plain copy. Copy the inputs in before each run."""

    def __init__(self, memory: Memory, tokens: int, outputs: int, context: int, has_tensor_cores: bool) -> None:
        self.constant = memory.constant
        self.tokens = tokens
        self.context = context
        self.has_tensor_cores = has_tensor_cores
        self._memory = memory
        self._addresses: dict[Hashable, int] = {}
        self.inputs = self.token_ids = memory.allocate(8 * (3 * tokens + outputs))
        self.positions = self.inputs + 8 * tokens
        self.last_positions = self.inputs + 16 * tokens
        self.output_rows = self.inputs + 24 * tokens
        self.block_tables = memory.allocate(8 * tokens)
        self.state_addresses = memory.allocate(16 * tokens)  # every token's source, and then every token's target
        self.rows = memory.constant(np.arange(1 << tokens.bit_length()))  # so that many batches share one

    def scratch(self, key: Hashable, nbytes: int) -> int:
        if key not in self._addresses:
            self._addresses[key] = self._memory.allocate(nbytes)
        return self._addresses[key]

    def address(self, buffer: Buffer) -> int:
        return self.scratch(buffer, 4 * buffer.rows * buffer.width)

    def addresses(self, operand: Operand) -> list[int]:
        """Of each of its arrays. A routing has its experts, and then its weights."""
        if isinstance(operand, Buffer):
            return [self.address(operand)]
        if isinstance(operand, Selection):
            return [self.scratch(operand, 8 * self.tokens * operand.size)]
        assignments = self.tokens * operand.top_k
        return [
            self.scratch((operand, "experts"), 8 * assignments),
            self.scratch((operand, "weights"), 4 * assignments),
        ]

    def on_card(self, weight: Weight) -> Weight:
        """A dense weight, with addresses on the card for its offsets."""
        return weight.moved(self._memory.dense)
