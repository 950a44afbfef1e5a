"""Conversation state: keys and values in fixed-size blocks, each holding every layer for its positions."""

from collections.abc import Sequence as Tokens
from typing import NamedTuple

import numpy as np

from colibri_kernels.layout import KV_BLOCK, Bytes1D, Floats2D, pieces_of, zeros


class Region(NamedTuple):
    """A layer's part of every block."""

    encoding: str
    offset: int


class BlockLayout:
    """Each attention layer reserves its part of a block while the model is built."""

    def __init__(self, is_quantised: bool) -> None:
        # Unquantised models are held to a float32 reference, which 16 bits would miss.
        self.encoding, self._value_bytes = ("f16", 2) if is_quantised else ("f32", 4)
        self.block_bytes = 0

    def reserve(self, values: int) -> Region:
        offset = self.block_bytes
        self.block_bytes += values * self._value_bytes
        return Region(self.encoding, offset)


class Sequence:
    """The tokens that have been computed, and the blocks that hold their state."""

    def __init__(self, layout: BlockLayout) -> None:
        self.tokens: list[int] = []
        self.table = np.zeros(0, np.int64)  # the blocks' addresses, for the kernels
        self.states: Floats2D | None = None  # of the latest chunk's tokens, if the model has an MTP head
        self._blocks: list[Bytes1D] = []
        self._block_bytes = layout.block_bytes

    def reserve(self, tokens: int) -> None:
        """Make room for this many more."""
        if (missing := pieces_of(len(self.tokens) + tokens, KV_BLOCK) - len(self._blocks)) > 0:
            self._set_blocks([*self._blocks, *zeros((missing, self._block_bytes), np.uint8)])

    def keep_prefix_of(self, tokens: Tokens[int]) -> int:
        """Forget everything from the first token that differs. Returns how many are kept."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        kept = next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(self.tokens), len(tokens)))
        del self.tokens[kept:]
        self._set_blocks(self._blocks[: pieces_of(kept, KV_BLOCK)])
        return kept

    def _set_blocks(self, blocks: list[Bytes1D]) -> None:
        # One statement, so that Ctrl-C can't leave the table pointing at blocks that are gone.
        self._blocks, self.table = blocks, np.array([block.ctypes.data for block in blocks], np.int64)
