"""A model's weights, in the daemon's arena. Kernels trust shapes, so each is checked here against the config."""

import mmap
import os

from colibri_kernels.encodings import encoding_named
from colibri_kernels.layout import Floats1D
from colibri_kernels.ops import Matrix
from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.mapping import map_arena


def check_shape(name: str, placed: protocol.Placed, shape: tuple[int, ...]) -> None:
    if placed.shape != shape:
        raise ColibriError(f"{name} has the shape {placed.shape}, but config.json calls for {shape}")
    if placed.nbytes != encoding_named(placed.encoding).nbytes(shape):
        raise ColibriError(f"{name} has {placed.nbytes} bytes, which doesn't fit {shape} in {placed.encoding}")


class Weights:
    """Matrices are bare addresses: they are good for as long as someone keeps `arena`."""

    def __init__(self, attached: protocol.Attached, descriptor: int) -> None:
        try:
            self.arena = map_arena(descriptor, mmap.PROT_READ)
        finally:
            os.close(descriptor)
        self.is_quantised = encoding_named(attached.experts[0].matrices["down"].encoding).quantised
        self._dense = attached.dense

    def __contains__(self, name: str) -> bool:
        return name in self._dense

    def _find(self, name: str, *shape: int) -> protocol.Placed:
        if name not in self._dense:
            raise ColibriError(f"none of its shards holds {name}. Download or copy the model again")
        check_shape(name, self._dense[name], shape)
        return self._dense[name]

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        placed = self._find(name, rows, columns)
        return Matrix(placed.encoding, self.arena.ctypes.data + placed.offset, rows, columns)

    def vector(self, name: str, length: int) -> Floats1D:
        """A float32 copy: vectors are too small to be worth a kernel for each encoding."""
        placed = self._find(name, length)
        stored = self.arena[placed.offset : placed.offset + placed.nbytes]
        return encoding_named(placed.encoding).decode(stored, placed.shape).reshape(length)
