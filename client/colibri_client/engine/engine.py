"""Tokens in, logits out: one attached model, its threads and its recorded programs."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.dispatch import Experts
from colibri_client.experts.gpu.watch import closing_with_daemon
from colibri_client.layers.parts import Parts
from colibri_client.models import build_decoder
from colibri_client.runtime.batch import Batch, Chunk, Outputs
from colibri_client.runtime.kv import BlockLayout, KVSpace, Sequence
from colibri_client.runtime.weights import Weights
from colibri_kernels.common.layout import ATTENTION, EXPERTS, KV_SPLIT, Floats2D, ceil_div
from colibri_kernels.cpu.pool import Pool
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)

SMALL_BATCH_TOKENS, LARGEST_KEPT_TOKENS, KEPT_BATCHES = 16, 512, 24
FEW_TOKENS, MOST_SPANS_APART = 4, 512  # the second for all of a batch's tokens together, since each takes scratch


class _Size(NamedTuple):
    tokens: int
    outputs: int
    splits: int
    is_mtp: bool = False

    def stays_beside(self, latest: "_Size") -> bool:
        """Small batches recur, though not at a depth that has been passed. Large ones are dear to keep."""
        if self.tokens <= SMALL_BATCH_TOKENS:
            return not 0 < self.splits < latest.splits // 2
        if latest.tokens <= SMALL_BATCH_TOKENS:
            return self.tokens <= LARGEST_KEPT_TOKENS
        return self.is_mtp != latest.is_mtp


def _spans_apart(tokens: int, end: int) -> int:
    """How many splits attention computes apart, since few tokens make too few pieces for the threads.

    It is 0 or a power of two, so that a batch is seldom recorded again.
    """
    splits = ceil_div(end, KV_SPLIT)
    return (
        1 << (splits - 1).bit_length()
        if tokens <= FEW_TOKENS and splits > 1 and splits * tokens <= MOST_SPANS_APART
        else 0
    )


class Spent(NamedTuple):
    """Seconds, since the model was loaded."""

    disk: float
    experts: float
    attention: float


class Engine:
    """Threads may share one: forward passes take turns."""

    def __init__(self, connection: Connection, attached: protocol.Attached, threads: int) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._prefill: tuple[int, int] | None = None  # as the daemon last heard
        self._problems: set[str] = set()  # that the user has been told of
        self._latest_size: _Size | None = None
        self._batches: dict[_Size, tuple[Batch, Outputs]] = {}
        with ExitStack() as resources:
            resources.enter_context(connection)
            weights = Weights(attached, connection.receive_descriptor())
            self._pool = resources.enter_context(Pool(threads))
            layout = BlockLayout(weights.is_quantised)
            self.experts = Experts(attached, weights, connection, self._pool)
            self.misses = self.experts.misses
            resources.callback(self.experts.close)
            if self.experts.vram:
                resources.enter_context(closing_with_daemon(self.experts.vram, connection, self._lock))
            config = attached.documents["config.json"]
            self.decoder = build_decoder(config, Parts(weights, self.experts, layout))
            self._exact_tokens = self.decoder.exact_tokens  # until the user has been warned
            # An MTP head's state at a position depends on the token after it.
            self._kv = KVSpace(connection, self._lock, config, layout, lookahead=int(self.decoder.mtp is not None))
            self._finalizer = weakref.finalize(self, resources.pop_all().close)

    def new_sequence(self) -> Sequence:
        return Sequence(self._kv)

    def require_room(self, tokens: int) -> None:
        self._kv.require_room(tokens)

    @property
    def is_attached(self) -> bool:
        with self._lock:
            return self._connection.is_alive

    @property
    def spent(self) -> Spent:
        experts, attention = (int(self._pool.spent_ns[account]) / 1e9 for account in (EXPERTS, ATTENTION))
        return Spent(self.misses.waited_seconds, experts + self.experts.vram.seconds, attention)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ColibriError("this model is closed. Load it again")

    def _batch(self, size: _Size) -> tuple[Batch, Outputs]:
        self._require_open()
        if size != self._latest_size:
            self._latest_size = size
            self._batches = {key: kept for key, kept in self._batches.items() if key == size or key.stays_beside(size)}
        if size in self._batches:
            self._batches[size] = self._batches.pop(size)  # the latest goes last
        else:
            if len(self._batches) >= KEPT_BATCHES:
                del self._batches[next(iter(self._batches))]
            batch, decoder = Batch(size.tokens, size.outputs, size.splits), self.decoder
            mtp = decoder.mtp if size.is_mtp else None
            outputs = mtp.record(batch, decoder.embedding, decoder.head) if mtp else decoder.record(batch)
            self._batches[size] = batch, outputs
        return self._batches[size]

    @functools.cached_property
    def scratch_bytes_per_token(self) -> int:
        """Of a prompt, which an MTP head follows."""
        with self._lock:
            sizes = [_Size(1, 1, 0), *[_Size(1, 0, 0, is_mtp=True)] * bool(self.decoder.mtp)]
            return sum(self._batch(size)[0].scratch_bytes for size in sizes)

    @property
    def share_in_memory(self) -> float:
        """Of the experts."""
        with self._lock:
            self._require_open()
            return self.experts.share_in_memory

    def forget_batches(self) -> None:
        """Give their scratch back, but for that of one token."""
        with self._lock:
            self._batches = {size: kept for size, kept in self._batches.items() if (size.tokens, size.splits) == (1, 0)}

    def check_tokens(self, tokens: list[int]) -> None:
        vocabulary = self.decoder.vocabulary
        if wrong := [token for token in tokens if not 0 <= token < vocabulary]:
            raise ColibriError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")

    def forward(self, chunks: list[Chunk], check: Callable[[], None] | None = None) -> NDArray[np.float32]:
        """The chunks' output logits, in order. If this raises, as `check` may make it, no sequence has changed."""
        for chunk in chunks:
            self.check_tokens(chunk.tokens)
        count, end = sum(len(x.tokens) for x in chunks), max(len(x.sequence.tokens) + len(x.tokens) for x in chunks)
        size = _Size(count, sum(each.outputs for each in chunks), _spans_apart(count, end))
        with self._lock:
            batch, (logits, states) = self._batch(size)
            for chunk in chunks:
                chunk.sequence.reserve(len(chunk.tokens))
                self._warn_if_inexact(len(chunk.sequence.tokens) + len(chunk.tokens))
            batch.fill(chunks)
            self._run(batch, self.misses.end_forward, check)
            for sequence, tokens, _ in chunks:
                sequence.tokens += tokens
                if states is not None:
                    sequence.states, states = states[: len(tokens)].copy(), states[len(tokens) :]
            return logits[:, : self.decoder.vocabulary] / np.float32(self.decoder.logit_divisor)

    def forward_mtp(self, chunk: Chunk, position: int, states: Floats2D) -> Outputs:
        """The MTP layer on the states from `position` on, each with the token after it. The sequence gains no token."""
        assert self.decoder.mtp
        with self._lock:
            splits = _spans_apart(len(chunk.tokens), position + len(chunk.tokens)) if chunk.outputs else 0
            batch, outputs = self._batch(_Size(len(chunk.tokens), chunk.outputs, splits, is_mtp=True))
            chunk.sequence.reserve(position + len(chunk.tokens) - len(chunk.sequence.tokens))
            batch.fill([chunk])
            batch.positions[:] = batch.rows + position
            self.decoder.mtp.inputs(batch)[:, : states.shape[1]] = states
            self._run(batch, self.misses.end_draft)
            return Outputs(outputs.logits.copy(), None if outputs.states is None else outputs.states.copy())

    def _warn_if_inexact(self, tokens: int) -> None:
        if self._exact_tokens and tokens > self._exact_tokens:
            log.warning(
                "Warning: this model's files have no indexer, so past %d tokens it attends to every position, and not "
                "to the ones that it was trained to pick. That is slower, and its answers may differ.",
                self._exact_tokens,
            )
            self._exact_tokens = None

    def _run(self, batch: Batch, end: Callable[[], None], check: Callable[[], None] | None = None) -> None:
        try:
            self.misses.begin_forward(batch.size)
            self._pool.run(batch.program, check)
            # Dense weights have no version: they were whole only if the daemon still counts us as attached.
            self._connection.check_alive()
            end()
        finally:
            self.misses.let_go()
            if self._connection.is_closed:
                self.close()

    def note_prefill(self, progress: tuple[int, int] | None) -> None:
        """For `status`: the tokens that are done, of how many."""
        with self._lock:
            if progress != self._prefill:
                self._prefill = progress
                self._connection.tell(protocol.Prefilling(progress and protocol.Progress(*progress)))

    def bytes_read(self) -> int:
        """What the daemon has read from disk for us. It has also taken in our routing by the time this returns."""
        with self._lock:
            self.misses.report()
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
