"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which come from the `gguf` package.

An entry is four or eight weights, each one of at most eight levels. A level and a sign bit make a nibble, and a table
of 16 integers says what that stands for.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGN_BIT = 3


class Codebook(NamedTuple):
    entries: NDArray[np.uint8]  # [entry, column], the number of each weight's level
    table: tuple[int, ...]

    @property
    def columns(self) -> int:
        return int(self.entries.shape[1])

    def words(self) -> list[int]:
        """Each entry in 32 bits: its first four levels in the bytes' low nibbles, and any others in the high ones."""
        shifts = [8 * (column % 4) + 4 * (column // 4) for column in range(self.columns)]
        return [int(word) for word in (self.entries.astype(np.int64) << shifts).sum(axis=1)]


@functools.cache
def load_codebook(name: str) -> Codebook:
    """`name` is a type's, such as IQ2_XXS."""
    from gguf import quants  # slow to import, and compiled kernels hold their own copy

    quant = getattr(quants, name)
    quant.init_grid()
    levels, entries = np.unique(quant.grid.astype(np.int64), return_inverse=True)
    levels = np.resize(levels, 2**SIGN_BIT)
    # IQ1's levels have signs of their own. Its bit moves them up or down by 1/8, so its table counts in eighths.
    table = [*(8 * levels + 1), *(8 * levels - 1)] if levels.min() < 0 else [*levels, *-levels]
    return Codebook(entries.reshape(quant.grid_shape).astype(np.uint8), tuple(map(int, table)))
