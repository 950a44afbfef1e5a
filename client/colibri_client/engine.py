"""Tokens in, logits out: one attached model, its threads and its recorded programs."""

import logging
import threading
import weakref
from contextlib import ExitStack, suppress

import numpy as np
from numpy.typing import NDArray

from colibri_client.batch import Batch, Chunk
from colibri_client.experts import Experts
from colibri_client.kv import BlockLayout, Sequence
from colibri_client.layers.parts import Parts
from colibri_client.models import build_decoder
from colibri_client.weights import Weights
from colibri_kernels.layout import Floats2D
from colibri_kernels.pool import Pool
from colibrid import protocol
from colibrid.connection import Connection
from colibrid.errors import ColibriError

log = logging.getLogger(__name__)

# Small batches recur, as in decoding, and their scratch is small. Of the larger ones only the latest is kept.
SMALL_BATCH_TOKENS = 16


class Engine:
    """Threads may share one: forward passes take turns."""

    def __init__(self, connection: Connection, attached: protocol.Attached, threads: int) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._problems: set[str] = set()  # that the user has been told of
        self._batches: dict[tuple[int, int], tuple[Batch, Floats2D]] = {}
        with ExitStack() as resources:
            resources.enter_context(connection)
            weights = Weights(attached, connection.receive_descriptor())
            self._pool = resources.enter_context(Pool(threads))
            self._layout = BlockLayout(weights.is_quantised)
            self.experts = Experts(attached.experts, weights, connection, self._pool)
            self.decoder = build_decoder(attached.documents["config.json"], Parts(weights, self.experts, self._layout))
            resources.callback(self.experts.close)
            self._finalizer = weakref.finalize(self, resources.pop_all().close)

    def new_sequence(self) -> Sequence:
        return Sequence(self._layout)

    def _batch(self, tokens: int, outputs: int) -> tuple[Batch, Floats2D]:
        if (tokens, outputs) not in self._batches:
            if tokens > SMALL_BATCH_TOKENS:
                self._batches = {key: kept for key, kept in self._batches.items() if key[0] <= SMALL_BATCH_TOKENS}
            batch = Batch(tokens, outputs)
            self._batches[tokens, outputs] = batch, self.decoder.record(batch)
        return self._batches[tokens, outputs]

    def forward(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        """The chunks' output logits, in order. If this raises, no sequence has changed."""
        vocabulary = self.decoder.vocabulary
        for chunk in chunks:
            if wrong := [token for token in chunk.tokens if not 0 <= token < vocabulary]:
                raise ColibriError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")
        with self._lock:
            if not self._finalizer.alive:
                raise ColibriError("this model is closed. Load it again")
            batch, logits = self._batch(sum(len(each.tokens) for each in chunks), sum(each.outputs for each in chunks))
            for chunk in chunks:
                chunk.sequence.reserve(len(chunk.tokens))
            batch.fill(chunks)
            self._run(batch)
            for chunk in chunks:
                chunk.sequence.tokens += chunk.tokens
            return logits[:, :vocabulary] / np.float32(self.decoder.logit_divisor)

    def _run(self, batch: Batch) -> None:
        try:
            self.experts.begin_forward(batch.size)
            self._pool.run(batch.program)
            # Dense weights have no version: they were whole only if the daemon still counts us as attached.
            self._connection.check_alive()
            self.experts.end_forward()
        finally:
            self.experts.let_go()
            if self._connection.is_closed:
                self.close()

    def bytes_read(self) -> int:
        """What the daemon has read from disk for us. It has also taken in our routing by the time this returns."""
        with self._lock:
            self.experts.report()
            usage = self._connection.ask(protocol.GetUsage(), protocol.Usage)
            for problem in set(usage.problems) - self._problems:
                log.warning("Warning: a copy of the model is dropped until it recovers: %s", problem)
            self._problems = set(usage.problems)
            return usage.bytes_read

    def close(self) -> None:
        with self._lock:
            with suppress(ColibriError):
                self.bytes_read()
            self._batches.clear()
            self._finalizer()
