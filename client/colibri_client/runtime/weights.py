"""A model's weights, in the daemon's arena. Kernels trust shapes, so each is checked here against the config."""

import mmap
import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_kernels.common.layout import MAX_PACKED_COLUMNS, Floats1D
from colibri_kernels.ops import Table, Weight
from colibri_kernels.quant.encodings import encoding_named
from colibrid.common.errors import ColibriError
from colibrid.common.mapping import map_arena
from colibrid.ipc import protocol

_NOTHING_APART = (0,) * len(protocol.SCALE_SUFFIXES)


def missing(name: str) -> ColibriError:
    return ColibriError(f"config.json calls for {name}, and none of the shards holds it. Is one of them missing?")


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise ColibriError(f"{name} has the shape {found}, but config.json calls for {expected}")


def find_matrix(placed: Mapping[str, protocol.Placed], name: str, rows: int, columns: int) -> Weight:
    found = placed[name]
    apart = [placed.get(name + suffix) for suffix in protocol.SCALE_SUFFIXES]
    _check(name, found, (rows, columns), [each.nbytes if each else 0 for each in apart])
    if encoding_named(found.encoding).library == "containers" and columns > MAX_PACKED_COLUMNS:
        raise ColibriError(f"{name} has {columns} columns; the limit for {found.encoding} is {MAX_PACKED_COLUMNS}")
    return Weight(found.encoding, found.offset, rows, columns, *(each.offset if each else None for each in apart))


def _check(
    name: str, placed: protocol.Placed, shape: tuple[int, ...], bytes_apart: Sequence[int] = _NOTHING_APART
) -> None:
    check_shape(name, placed.shape, shape)
    if (placed.nbytes, *bytes_apart) != encoding_named(placed.encoding).part_bytes(shape):
        raise ColibriError(f"{name} has {placed.nbytes} bytes, which doesn't fit {shape} in {placed.encoding}")


class Weights:
    """Finds dense weights by name. Their offsets count from the start of `arena`."""

    def __init__(self, attached: protocol.Attached, descriptor: int) -> None:
        try:
            self.arena = map_arena(descriptor, mmap.PROT_READ)
        finally:
            os.close(descriptor)
        self._dense = attached.dense
        self._tables = attached.tables
        self._elsewhere = set(attached.stage.other_tensors if attached.stage else ())
        if attached.stage:
            down_encoding = attached.stage.first_down_encoding
        elif attached.experts:
            down_encoding = attached.experts[0].matrices["down"].encoding
        else:
            self._require(protocol.FIRST_MLP)
            down_encoding = self._dense[protocol.FIRST_MLP].encoding
        self.is_quantised = encoding_named(down_encoding).quantised

    def __contains__(self, name: str) -> bool:
        """Whether the model has it, in this pipeline stage or another."""
        return name in self._dense or name in self._elsewhere

    def _require(self, name: str) -> None:
        if name not in self._dense:
            raise missing(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        self._require(name)
        return self._dense[name].shape

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        self._require(name)
        return find_matrix(self._dense, name, rows, columns)

    def vector(self, name: str, length: int) -> Floats1D:
        return self.tensor(name, length).reshape(length)

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Return a float32 copy, for one that is too small to be worth a kernel for each encoding."""
        self._require(name)
        placed = self._dense[name]
        _check(name, placed, shape)
        return encoding_named(placed.encoding).decode(self.arena[placed.offset : placed.offset + placed.nbytes], shape)

    def integers(self, name: str, *shape: int) -> NDArray[np.int64]:
        self._require(name)
        placed = self._dense[name]
        check_shape(name, placed.shape, shape)
        if placed.encoding not in protocol.INTEGERS:
            raise ColibriError(f"{name} is {placed.encoding.upper()}, and it should be I64 or I32")
        stored = self.arena[placed.offset : placed.offset + placed.nbytes]
        return stored.view(np.int32 if placed.encoding == "i32" else np.int64).astype(np.int64).reshape(shape)

    def table(self, name: str, columns: int) -> Table:
        if name not in self._tables:
            raise missing(name)
        encoding, shape = self._tables[name]
        check_shape(name, shape, (shape[0], columns))
        return Table(name, encoding, *shape)
