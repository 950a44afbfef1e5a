"""One pipeline stage: some layers of a model, with their sequence state, on that machine's own daemon."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from colibri_client.distributed.carried import TableOp, record_layers, tables_of
from colibri_client.distributed.messages import Pass, Position, SentChunk
from colibri_client.engine.capacity import Capacity
from colibri_client.engine.engine import Engine
from colibri_client.layers.decoder import Decoder
from colibri_client.runtime.batch import BatchShape, Carried, Chunk, Recorded
from colibri_client.runtime.images import Images, ImageSpan
from colibri_client.runtime.sequence import Sequence
from colibri_kernels import KernelError
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.cluster.node import Node
from colibrid.common.errors import ColibriError, StageFullError
from colibrid.common.machine import default_threads
from colibrid.ipc import protocol

Reservation = Literal["prompt", "tokens", "draft"]


class StageFacts(NamedTuple):
    tables: list[TableOp]
    received: list[str]  # the names of the values that it needs
    forgets_positions: bool


class Lookup(NamedTuple):
    """A prompt to find in the prefix cache."""

    prompt: list[int]
    images: list[ImageSpan]
    salt: str
    branches: list[int]
    most: int
    snapshots_due: set[int]


class Reserved(NamedTuple):
    draft: int  # the tokens of a draft that it has room for
    length: int  # that the sequence has blocks for


class _StageEngine(Engine):
    @staticmethod
    def record(decoder: Decoder, shape: BatchShape) -> Recorded:
        return record_layers(decoder, shape)

    def forward_layers(self, chunks: list[Chunk], carried: Carried, abandoned: Collection[Sequence]) -> Carried:
        def check() -> None:
            if all(chunk.sequence in abandoned for chunk in chunks):
                raise ColibriError("the pass was abandoned")

        with self._lock:
            batch = self._run_pass(chunks, check, carried)
            self._pool.rest()  # The other stages run before our next pass.
            return {name: rows.copy() for name, rows in batch.sent.items()}


class Stage(Node):
    """The caller numbers the sequences. Its calls arrive in order, so it needn't wait for one to send the next."""

    def __init__(self) -> None:
        super().__init__()
        self._engine: _StageEngine | None = None
        self._sequences: dict[int, Sequence] = {}
        self._cached: set[int] = set()  # those that use the prefix cache
        self._draft_starts: dict[int, int] = {}  # for those whose last pass may still be taken back
        self._abandoned: set[Sequence] = set()
        self._wanted: set[str] = set()

    @property
    def engine(self) -> _StageEngine:
        assert self._engine
        return self._engine

    def open(self, name: str, layers: range) -> StageFacts:
        connection = self.connect()
        attached = connection.ask(protocol.Attach(name, (layers.start, layers.stop)), protocol.Attached)
        threads = os.environ.get("COLIBRI_THREADS", "")
        try:
            engine = _StageEngine(connection, attached, int(threads) if threads.isdecimal() else default_threads())
        except KernelError as error:
            raise ColibriError(str(error)) from error
        self._engine = engine
        received = [*record_layers(engine.decoder, BatchShape(1, 0, 0)).received]
        return StageFacts(tables_of(engine.decoder), received, engine.forgets_positions)

    def pass_on(self, names: set[str]) -> None:
        """Name the values that later stages need, or the caller."""
        self._wanted = names

    def capacity(self) -> tuple[Capacity, bool]:
        """And whether it would rather have long prefill chunks."""
        return self.engine.capacities()[0], self.engine.prefers_long_chunks

    def _sequence(self, position: Position) -> Sequence:
        number, length = position
        if number not in self._sequences:
            self._sequences[number] = self.engine.new_sequence()
        sequence = self._sequences[number]
        # A caller that has not taken a draft's pass can only be closing the sequence.
        if length > (start := self._draft_starts.pop(number, length)):
            sequence.accept(min(length, len(sequence.tokens)) - start)
            self._commit(number)
        return sequence

    def _commit(self, number: int) -> None:
        if number in self._cached:
            self._sequences[number].commit()

    def resume(self, number: int, lookup: Lookup) -> int:
        """As a sequence's own. It may be called again with a lower `most`, until all stages agree."""
        self.close_sequence(Position(number, 0))
        sequence = self._sequence(Position(number, 0))
        self._cached.add(number)
        sequence.images = Images(lookup.images)
        known = sequence.resume(lookup.prompt, lookup.salt, lookup.branches, lookup.most)
        sequence.snapshots_due = lookup.snapshots_due  # A snapshot is of use only if every stage has it.
        return known

    def place_images(self, position: Position, spans: list[ImageSpan]) -> None:
        """Their embeddings come in the residual."""
        self._sequence(position).images = Images(spans)

    def reserve(self, position: Position, kind: Reservation, tokens: int) -> Reserved:
        sequence = self._sequence(position)
        draft = 0
        if kind == "draft":
            draft = sequence.reserve_draft(tokens)
        elif kind == "prompt":
            sequence.reserve_prompt(tokens)
        else:
            sequence.reserve(tokens)
        return Reserved(draft, len(sequence.table) * KV_BLOCK)

    def forward(self, message: bytes) -> bytes:
        before = Pass.decode(message)
        sent = before.chunks
        chunks = [Chunk(self._sequence(each.position), each.tokens, 0, each.drafted) for each in sent]
        spent = self.engine.spent
        for each, chunk in zip(sent, chunks, strict=True):
            assert len(chunk.sequence.tokens) == each.position.tokens
            if each.frees_spares:
                chunk.sequence.free_spares()
        try:
            for chunk in chunks:
                chunk.sequence.reserve(len(chunk.tokens))
        except ColibriError:
            computed = self._compute_in_parts(sent, before.carried)
        else:
            computed = self._compute(sent, before.carried)
        for chunk in chunks:
            if not chunk.drafted:
                with suppress(ColibriError):  # With room for its next token, the caller needn't stop to ask.
                    chunk.sequence.reserve(1)
        carried = before.carried | computed
        lengths = [min(len(x.sequence.table) * KV_BLOCK, n) for x, n in zip(chunks, before.lengths, strict=True)]
        wanted = {name: carried[name] for name in self._wanted.intersection(carried)}
        return Pass(sent, wanted, before.spent.plus(self.engine.spent.since(spent)), lengths).encode()

    def _compute(self, sent: list[SentChunk], carried: Carried) -> Carried:
        chunks = [Chunk(self._sequences[each.position.sequence], each.tokens, 0, each.drafted) for each in sent]
        computed = self.engine.forward_layers(chunks, carried, self._abandoned)
        for (number, start), _, drafted, _ in sent:
            if drafted:
                self._draft_starts[number] = start
            else:
                self._commit(number)
        return computed

    def _compute_in_parts(self, sent: list[SentChunk], carried: Carried) -> Carried:
        """A prompt's sliding windows are freed as it goes, so short parts fit where the whole chunk doesn't."""
        parts = []
        row = 0
        for chunk in sent:
            sequence, tokens = self._sequences[chunk.position.sequence], chunk.tokens
            while tokens:
                try:
                    count = sequence.reserve_chunk(len(tokens))  # A draft has its room already.
                except ColibriError as error:
                    raise StageFullError(str(error)) from error
                rows = {name: values[row : row + count] for name, values in carried.items()}
                parts.append(self._compute([chunk._replace(tokens=tokens[:count])], rows))
                row += count
                tokens = tokens[count:]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def abandon(self, number: int) -> None:
        """Call it at once, ahead of `close_sequence`. Passes of nothing but such sequences are given up."""
        if sequence := self._sequences.get(number):
            self._abandoned.add(sequence)

    def close_sequence(self, position: Position) -> None:
        if position.sequence in self._sequences:
            sequence = self._sequence(position)
            del self._sequences[position.sequence]
            self._cached.discard(position.sequence)
            self._abandoned.discard(sequence)
            sequence.close()

    def bytes_read(self) -> int:
        return self.engine.bytes_read()

    def forget_batches(self) -> None:
        self.engine.forget_batches()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        super().close()
