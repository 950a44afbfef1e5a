"""A pass on its way through the stages. It travels as bytes, which Ray hands on in half the time of an object."""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from colibri_client.engine.engine import Spent
from colibri_client.runtime.batch import Carried


class Position(NamedTuple):
    """A sequence, and its length as the caller has it. If that is shorter, the rest was a wrong draft."""

    sequence: int
    tokens: int


class SentChunk(NamedTuple):
    position: Position
    tokens: list[int]
    drafted: int
    frees_spares: bool


class _Rows(NamedTuple):
    dtype: str
    rows: int
    data: memoryview


_DECODER = msgspec.msgpack.Decoder(tuple[list[SentChunk], dict[str, _Rows], Spent, list[int]])


class Pass(NamedTuple):
    chunks: list[SentChunk]
    carried: Carried
    spent: Spent  # by the stages so far
    lengths: list[int]  # that each chunk's sequence has blocks for, on all of those

    def encode(self) -> bytes:
        rows = {name: _Rows(values.dtype.str, len(values), values.data) for name, values in self.carried.items()}
        return msgspec.msgpack.encode((self.chunks, rows, self.spent, self.lengths))

    @classmethod
    def decode(cls, message: bytes) -> Self:
        chunks, rows, spent, lengths = _DECODER.decode(message)
        carried = {name: np.frombuffer(data, dtype).reshape(count, -1) for name, (dtype, count, data) in rows.items()}
        return cls(chunks, carried, spent, lengths)
