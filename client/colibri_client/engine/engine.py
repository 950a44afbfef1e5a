"""Tokens in, logits out: one attached model, its threads and its recorded programs."""

import functools
import logging
import operator
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.engine.capacity import Capacity
from colibri_client.engine.node_views import NodeView
from colibri_client.experts.dispatch import Experts
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import KVLayout, Lookup, Parts
from colibri_client.models import build_decoder
from colibri_client.runtime.batch import Batch, BatchShape, Carried, Chunk, Recorded, Span, Work, has_images
from colibri_client.runtime.kv import KVSpace, StateShape, windows_of
from colibri_client.runtime.sequence import Sequence
from colibri_client.runtime.tables import read_rows
from colibri_client.runtime.weights import Weights
from colibri_kernels.common.layout import ATTENTION, EXPERTS, KV_BLOCK, KV_SPLIT, Floats2D, ceil_div
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import OpList
from colibri_kernels.ops.mixture import skip_unread_experts
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import GIB
from colibrid.common.tasks import require_task
from colibrid.formats.tasks import task_of
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

if TYPE_CHECKING:
    from colibri_client.gpu.backend import Gpus

log = logging.getLogger(__name__)

# Recorded batches are kept for reuse, as CUDA graphs are. These say which, and how many.
SMALL_BATCH_TOKENS = 16
LARGEST_KEPT_TOKENS = 512
KEPT_BATCHES = 24

# A few hundred tokens use every expert, so each prefill chunk reads all those that are not in memory.
# A model that streams from disk therefore gets long chunks, and so does a GPU.
SHORT_CHUNK, LONG_CHUNK, LONG_CHUNK_SCRATCH_BYTES = 512, 4096, GIB
NEARLY_ALL = 0.95  # of the experts

SPLIT_KV_MAX_TOKENS = 4
MAX_SPLITS = 512  # for all of a batch's tokens together, since each split takes scratch


def _is_kept(shape: BatchShape, latest: BatchShape) -> bool:
    """Whether a recorded batch of this shape is worth keeping, now that `latest` runs.

    Small batches recur, though not with the few splits of a much shorter context. Large ones take much scratch.
    """
    if shape.tokens <= SMALL_BATCH_TOKENS:
        return not 0 < shape.splits < latest.splits // 2
    if latest.tokens <= SMALL_BATCH_TOKENS:
        return shape.tokens <= LARGEST_KEPT_TOKENS
    return shape.is_mtp != latest.is_mtp


def _kv_splits(tokens: int, end: int) -> int:
    """Return how many KV splits attention computes in parallel, for a batch whose last position is before `end`.

    Few tokens make too few work items for the threads. The result is 0 or a power of two, so that a batch is seldom
    recorded again.
    """
    splits = ceil_div(end, KV_SPLIT)
    if tokens > SPLIT_KV_MAX_TOKENS or splits <= 1 or splits * tokens > MAX_SPLITS:
        return 0
    return 1 << (splits - 1).bit_length()


def _spans_of(chunks: list[Chunk]) -> list[Span]:
    """Reserve what the chunks need. Only then do they take spare slots for snapshots, which could use that room."""
    for sequence, tokens, *_ in chunks:
        sequence.reserve(len(tokens))
    spans = []
    for sequence, tokens, _, drafted, _ in chunks:
        start = len(sequence.tokens)
        spans.append(Span(sequence, start, start + len(tokens), sequence.plan_pass(len(tokens), drafted)))
    return spans


class Spent(NamedTuple):
    """Seconds spent on each kind of work since the model was loaded, and the experts that were needed for it."""

    disk: float = 0
    experts: float = 0
    attention: float = 0
    hits: int = 0
    misses: int = 0

    def plus(self, more: "Spent") -> "Spent":
        return Spent._make(map(operator.add, self, more))

    def since(self, earlier: "Spent") -> "Spent":
        return Spent._make(map(operator.sub, self, earlier))


class Engine:
    """Runs forward passes of one model. Threads may share it: their passes take turns."""

    stages = 1  # the machines that its layers run on
    passes_in_flight = 1  # how many may have been sent, and not yet been finished with `forward`

    def __init__(self, connection: Connection, attached: protocol.Attached, threads: int) -> None:
        self.task = task_of(attached.documents)
        self._name = attached.name
        self._connection = connection
        self._lock = threading.RLock()
        self._prefill: tuple[int, int] | None = None  # as the daemon last heard
        self._problems: set[str] = set()  # that the user has been told of
        self._latest_shape: BatchShape | None = None
        self._batches: dict[BatchShape, Batch] = {}
        with ExitStack() as resources:
            resources.enter_context(connection)
            weights = Weights(attached, connection.receive_descriptor())
            self._pool = resources.enter_context(Pool(threads))
            layout = KVLayout(weights.is_quantised)
            self.experts = Experts(attached, weights, connection, self._pool)
            self.misses = self.experts.misses
            resources.callback(self.experts.close)
            config = attached.documents["config.json"]
            stage = attached.stage
            layers = range(*stage.layers) if stage else None
            self.decoder = build_decoder(config, Parts(weights, self.experts, layout, self.task, layers))
            if stage and stage.is_recurrent:  # Every stage takes snapshots, so that all can resume at the same token.
                layout.reserve_recurrent(1)
            self._exact_tokens = self.decoder.exact_tokens  # until the user has been warned
            # An MTP head's state at a position depends on the token after it.
            lookahead = int(self.decoder.mtp is not None)
            windows = windows_of(layout.windowed, layout.longest_window)
            shape = StateShape(layout.encoding, layout.block_bytes, layout.recurrent_bytes, windows, lookahead)
            self._kv = KVSpace(connection, self._lock, config, shape)
            # Such a model must be told where to keep its state.
            self.forgets_positions = bool(layout.recurrent_bytes or windows.ranges)
            self.gpus: Gpus | None = None
            if attached.cards:
                self.gpus = self._open_gpus(attached, layout.encoding, resources)
            self._finalizer = weakref.finalize(self, resources.pop_all().close)

    def _open_gpus(self, attached: protocol.Attached, kv_encoding: str, resources: ExitStack) -> "Gpus":
        from colibri_client.gpu.backend import Gpus  # only now, so that a client with no GPU starts sooner
        from colibri_client.gpu.watch import watching

        gpus = Gpus(self._connection, self.experts, self._kv, self._pool, functools.partial(self.record, self.decoder))
        resources.callback(gpus.close)
        gpus.open(attached, self.decoder.mtp is not None, kv_encoding)
        resources.enter_context(watching(gpus, self._connection, self._lock))
        return gpus

    @staticmethod
    def record(decoder: Decoder, shape: BatchShape) -> Recorded:
        ops = OpList(shape.tokens, shape.outputs, shape.has_images)
        mtp = decoder.mtp if shape.is_mtp else None
        outputs = mtp.record(ops, decoder.embedding, decoder.head) if mtp and decoder.head else decoder.record(ops)
        return Recorded(ops, *outputs, decoder.state_width)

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
        counts = self.misses.routing_counts
        return Spent(self.misses.waited_seconds, experts, attention, counts.hits, counts.misses)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ColibriError("this model is closed. Load it again")

    def _batch(self, shape: BatchShape) -> Batch:
        self._require_open()
        if shape != self._latest_shape:
            self._latest_shape = shape
            self._batches = {key: kept for key, kept in self._batches.items() if key == shape or _is_kept(key, shape)}
        if shape in self._batches:
            self._batches[shape] = self._batches.pop(shape)  # the latest goes last
        else:
            if len(self._batches) >= KEPT_BATCHES:
                del self._batches[next(iter(self._batches))]
            self._batches[shape] = self._record_and_lower(shape)
        return self._batches[shape]

    def _record_and_lower(self, shape: BatchShape) -> Batch:
        recorded = self.record(self.decoder, shape)
        if not recorded.states and not recorded.sent:
            skip_unread_experts(recorded.ops)
        lowering = Lowering(recorded.ops, self.experts.arena_address, shape.splits, self.experts.add_steps)
        return Batch.of(lowering, recorded)

    @functools.cached_property
    def scratch_bytes_per_token(self) -> int:
        """The scratch that one token of a prompt takes, with the MTP head's if there is one."""
        with self._lock:
            shapes = [BatchShape(1, 1, 0)]
            if self.decoder.mtp:
                shapes.append(BatchShape(1, 0, 0, is_mtp=True))
            return sum(self._batch(shape).scratch_bytes for shape in shapes)

    @property
    def fraction_in_memory(self) -> float:
        """The fraction of the model's experts that are in RAM or VRAM."""
        with self._lock:
            self._require_open()
            return self.experts.fraction_in_memory

    @functools.cached_property
    def _expert_bytes(self) -> int:
        return sum(matrix.nbytes for expert in self.experts.placed for matrix in expert.matrices.values())

    def capacities(self) -> list[Capacity]:
        """One for each daemon that holds a part of its state."""
        gpus = self.gpus
        blocks, scratch_bytes = (gpus.max_kv_blocks, gpus.prefill_scratch_bytes) if gpus else (None, None)
        return [Capacity(self._kv.room, self._expert_bytes, blocks, self.scratch_bytes_per_token, scratch_bytes)]

    def shared_blocks(self) -> int:
        return self._kv.shared_blocks()

    @property
    def prefers_long_chunks(self) -> bool:
        return bool(self.gpus) or self.fraction_in_memory < NEARLY_ALL

    @property
    def longest_chunk(self) -> int:
        """The most tokens of a prompt whose scratch fits."""
        fitting = min(each.scratch_tokens(LONG_CHUNK_SCRATCH_BYTES) for each in self.capacities())
        return max(SHORT_CHUNK, min(LONG_CHUNK, fitting - fitting % KV_BLOCK))

    def look_at_others(self, with_experts: bool) -> list[NodeView]:
        """At the other daemons that it uses."""
        return []

    def forget_batches(self) -> None:
        """Free the recorded batches and their scratch, except those of a single token."""
        with self._lock:
            if self.gpus:
                self.gpus.forget_passes()
            self._batches = {
                shape: kept for shape, kept in self._batches.items() if (shape.tokens, shape.splits) == (1, 0)
            }

    def check_tokens(self, tokens: list[int]) -> None:
        vocabulary = self.decoder.vocabulary
        wrong = [token for token in tokens if not 0 <= token < vocabulary]
        if wrong:
            raise ColibriError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")

    def send(self, chunks: list[Chunk]) -> None:
        """Start a pass on other machines, if there are any. `forward` finishes the passes, in the same order."""

    def forward(self, chunks: list[Chunk], check: Callable[[], None] | None = None) -> NDArray[np.float32]:
        """Return the chunks' output logits, in order. If this raises, as `check` may make it, no sequence changes."""
        require_task(self._name, self.task, "generation")
        return self._forward(chunks, self.decoder.vocabulary, check)

    @property
    def output_width(self) -> int:
        """Of the rows that `encode` returns."""
        return 1 if self.task == "reranking" else self.decoder.embedding.columns

    def encode(self, chunks: list[Chunk], check: Callable[[], None] | None = None) -> NDArray[np.float32]:
        """As `forward`, for a model that embeds or reranks: each output is a token's final state, or its score."""
        decoder = self.decoder
        for chunk in chunks:  # kernels read the tables of positions and types unchecked
            assert len(chunk.sequence.tokens) + len(chunk.tokens) <= decoder.context
            if max(chunk.token_types or [0]) >= decoder.token_types:
                raise ColibriError(f"tokenizer.json gives more token types than the model's {decoder.token_types}")
        return self._forward(chunks, self.output_width, check)

    def _forward(
        self, chunks: list[Chunk], width: int, check: Callable[[], None] | None, carried: Carried | None = None
    ) -> NDArray[np.float32]:
        with self._lock:
            return self._run_pass(chunks, check, carried).logits[:, :width] / np.float32(self.decoder.logit_divisor)

    def _run_pass(self, chunks: list[Chunk], check: Callable[[], None] | None, carried: Carried | None) -> Batch:
        """Call it with the lock, and read the results before letting go."""
        for chunk in chunks:
            self.check_tokens(chunk.tokens)
        count = sum(len(x.tokens) for x in chunks)
        end = max(len(x.sequence.tokens) + len(x.tokens) for x in chunks)
        self._require_open()
        self._warn_if_inexact(end)
        given = {lookup.input(count): self._look_up(lookup, chunks) for lookup in self.decoder.lookups}
        spans = _spans_of(chunks)
        outputs = sum(each.outputs for each in chunks)
        shape = BatchShape(count, outputs, _kv_splits(count, end), has_images=has_images(spans))
        batch = self._compute(Work(chunks, spans, given, carried), shape, self.misses.end_forward, check)
        states = batch.states
        for sequence, tokens, *_ in chunks:
            sequence.extend(tokens)
            if states is not None:
                sequence.states = states[: len(tokens)].copy()
                states = states[len(tokens) :]
        return batch

    def _look_up(self, lookup: Lookup, chunks: list[Chunk]) -> Floats2D:
        rows = np.concatenate([lookup.rows_for(chunk.sequence.tokens, chunk.tokens) for chunk in chunks])
        started = time.perf_counter()
        values = read_rows(self._connection, self._pool, lookup.table, rows.ravel(), lookup.scale)
        self.misses.waited_seconds += time.perf_counter() - started
        return values.reshape(len(rows), -1)

    def forward_mtp(self, chunk: Chunk, position: int, states: Floats2D) -> tuple[Floats2D, Floats2D | None]:
        """Run the MTP layer on the hidden states from `position` on, each with the token after it.

        It returns the logits and the next hidden states. The sequence gains no token.
        """
        assert self.decoder.mtp
        span = Span(chunk.sequence, position, position + len(chunk.tokens))
        splits = _kv_splits(len(chunk.tokens), span.stop) if chunk.outputs else 0
        shape = BatchShape(len(chunk.tokens), chunk.outputs, splits, is_mtp=True)
        with self._lock:
            self._require_open()
            chunk.sequence.reserve(span.stop - len(chunk.sequence.tokens))
            given = {self.decoder.mtp.input(shape.tokens): states}
            batch = self._compute(Work([chunk], [span], given), shape, self.misses.end_draft)
            return batch.logits.copy(), None if batch.states is None else batch.states.copy()

    def _warn_if_inexact(self, tokens: int) -> None:
        if self._exact_tokens and tokens > self._exact_tokens:
            log.warning(
                "Warning: this model's files have no indexer, so past %d tokens it attends to every position, and not "
                "to the ones that it was trained to pick. That is slower, and its answers may differ.",
                self._exact_tokens,
            )
            self._exact_tokens = None

    def _compute(
        self, work: Work, shape: BatchShape, end: Callable[[], None], check: Callable[[], None] | None = None
    ) -> Batch:
        """Run a pass, on the GPUs if they can, and return the batch that has its results."""

        def run(program: Program) -> None:
            self.misses.begin_forward(shape.tokens)
            self._pool.run(program, check)

        try:
            batch = self.gpus.run(work, shape, run) if self.gpus else None
            if batch is None:
                batch = self._batch(shape)
                batch.fill(work)
                run(batch.lowering.program)
            # Dense weights have no version: they were intact only if the daemon still counts us as attached.
            self._connection.check_alive()
            end()
            return batch
        finally:
            self.misses.release_leases()
            if self._connection.is_closed:
                self.close()

    def note_prefill(self, progress: tuple[int, int] | None) -> None:
        """Tell the daemon how many prompt tokens are done, and of how many, for `status` to show."""
        with self._lock:
            if progress != self._prefill:
                self._prefill = progress
                self._connection.tell(protocol.Prefilling(protocol.Progress(*progress) if progress else None))

    def bytes_read(self) -> int:
        """Return what the daemon has read from disk for us. By then it has also taken in our routing counts."""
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
