"""The caller's engine on a cluster: it embeds, has the stages compute the layers, and computes the logits."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import NDArray

from colibri_client.distributed.carried import between_layers, by_name, record_embedding
from colibri_client.distributed.pipeline import Pipeline
from colibri_client.distributed.sequence import ClusterSequence
from colibri_client.engine.capacity import Capacity
from colibri_client.engine.engine import SHORT_CHUNK, Engine, Spent
from colibri_client.engine.node_views import NodeView
from colibri_client.layers.decoder import Decoder
from colibri_client.runtime.batch import Batch, BatchShape, Carried, Chunk, Recorded, Span, Work, has_images
from colibri_kernels.common.layout import KV_BLOCK
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.ops import OpList
from colibrid.common.errors import ColibriError, NodeLostError
from colibrid.common.sizes import MIB
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

MAX_RESIDUAL_BYTES = 128 * MIB  # of one chunk. Ray holds several at once, outside the daemon's budget
KEPT_EMBEDDING_TOKENS = 64  # Programs are kept for passes up to this size.


def _sequence_of(chunk: Chunk) -> ClusterSequence:
    return cast("ClusterSequence", chunk.sequence)


class ClusterEngine(Engine):
    """It owns the pipeline. After a `NodeLostError`, only a new engine can go on."""

    def __init__(self, connection: Connection, attached: protocol.Attached, threads: int, pipeline: Pipeline) -> None:
        super().__init__(connection, attached, threads)
        self._pipeline = pipeline
        self.stages = len(pipeline.stages)
        self.passes_in_flight = self.stages + 1  # so that the stages stay busy while we sample
        self.forgets_positions |= any(facts.forgets_positions for facts in pipeline.facts)
        self._tables = [*{table.out.name: table for facts in pipeline.facts for table in facts.tables}.values()]
        self._results = [*by_name(between_layers(self.decoder, OpList(1, 0)))]
        pipeline.route(self._results)
        self._embeddings: dict[BatchShape, Batch] = {}
        self._remote_bytes_read = 0

    @staticmethod
    def record(decoder: Decoder, shape: BatchShape) -> Recorded:
        if shape.is_mtp:
            return Engine.record(decoder, shape)
        ops = OpList(shape.tokens, shape.outputs)
        return Recorded(ops, *decoder.record_head(ops), decoder.state_width, by_name(between_layers(decoder, ops)))

    def new_sequence(self) -> ClusterSequence:
        if not self._kv.reserved_blocks():  # Then no pass is in the way, and the caches may have warmed up.
            self._pipeline.ask_capacities()
        return ClusterSequence(self._kv, self._pipeline)

    def capacities(self) -> list[Capacity]:
        return [*super().capacities(), *self._pipeline.capacities]

    @property
    def prefers_long_chunks(self) -> bool:
        return self._pipeline.prefers_long_chunks

    @property
    def longest_chunk(self) -> int:
        token_bytes = sum(4 * buffer.width for buffer in between_layers(self.decoder, OpList(1, 0)))
        return min(super().longest_chunk, max(SHORT_CHUNK, MAX_RESIDUAL_BYTES // token_bytes // KV_BLOCK * KV_BLOCK))

    def require_room(self, tokens: int) -> None:
        super().require_room(tokens)
        for (member, _), capacity in zip(self._pipeline.stages, self._pipeline.capacities, strict=True):
            if problem := capacity.kv.refusal(tokens):
                raise ColibriError(f"on {member.name}, {problem}")

    @property
    def spent(self) -> Spent:
        return super().spent.plus(self._pipeline.spent)

    def _embed(self, chunks: list[Chunk]) -> Carried:
        starts = [len(chunk.sequence.tokens) + chunk.sequence.ahead for chunk in chunks]
        spans = [Span(x.sequence, start, start + len(x.tokens)) for x, start in zip(chunks, starts, strict=True)]
        shape = BatchShape(sum(len(chunk.tokens) for chunk in chunks), 0, 0, has_images=has_images(spans))
        batch = self._embeddings.get(shape)
        if batch is None:
            recorded = record_embedding(self.decoder, self._tables, shape)
            batch = Batch.of(Lowering(recorded.ops, self.experts.arena_address, 0, self.experts.add_steps), recorded)
            if shape.tokens <= KEPT_EMBEDDING_TOKENS:
                self._embeddings[shape] = batch
        batch.fill(Work([chunk._replace(outputs=0) for chunk in chunks], spans, {}))
        self._pool.run(batch.lowering.program)
        self._pool.rest()
        self._connection.check_alive()  # or the embeddings may have been freed
        return batch.sent

    def send(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.check_tokens(chunk.tokens)
        with self._lock:
            self._require_open()
            carried = self._embed(chunks)
            sent = self._pipeline.send([_sequence_of(x).to_send(x) for x in chunks], carried)
            row = 0
            for place, chunk in enumerate(chunks):
                _sequence_of(chunk).note_sent(sent, place, slice(row, row + len(chunk.tokens)))
                row += len(chunk.tokens)

    def forward(self, chunks: list[Chunk], check: Callable[[], None] | None = None) -> NDArray[np.float32]:
        """If `check` raises, the pass stays on its way. The stages give it up once all its sequences are closed."""
        if not chunks[0].sequence.ahead:
            self.send(chunks)
        parts = [_sequence_of(chunk).receive(check) for chunk in chunks]
        carried = {name: np.concatenate([part[name] for part in parts]) for name in self._results}
        return self._forward(chunks, self.decoder.vocabulary, None, carried)

    def forget_batches(self) -> None:
        super().forget_batches()
        self._pipeline.tell("forget_batches")

    def bytes_read(self) -> int:
        with suppress(NodeLostError):  # The next pass finds that out too, and this answer is whole.
            self._remote_bytes_read = sum(self._pipeline.ask("bytes_read"))
        return super().bytes_read() + self._remote_bytes_read

    def look_at_others(self, with_experts: bool) -> list[NodeView]:
        return self._pipeline.look_at_others(with_experts)

    def close(self) -> None:
        self._pipeline.close()
        self._embeddings.clear()
        super().close()
