"""Pixels in, embeddings out: a model's vision tower, attached for as long as a prompt's images take."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from colibri_client.experts.dispatch import Experts
from colibri_client.images.prompts import Pixels
from colibri_client.layers.parts import KVLayout, Parts
from colibri_client.runtime.batch import Batch, BatchShape, Chunk, Recorded, Span, Work
from colibri_client.runtime.images import Images, ImageSpan
from colibri_client.runtime.kv import KVSpace, StateShape
from colibri_client.runtime.sequence import Sequence
from colibri_client.runtime.weights import Weights
from colibri_client.towers import TOWERS
from colibri_kernels.common.layout import Floats2D, padded
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops import OpList
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


class TowerEngine:
    """All that it opens is closed with `resources`. The daemon keeps the weights until it needs their room."""

    def __init__(self, connection: Connection, name: str, threads: int, resources: ExitStack) -> None:
        attached = connection.ask(protocol.Attach(name, tower=True), protocol.Attached)
        assert attached.tower
        assert attached.tower.config
        self.identity = attached.tower.identity
        self._config = attached.tower.config
        self._connection = connection
        weights = Weights(attached, connection.receive_descriptor())
        self._pool = resources.enter_context(Pool(threads))
        self._experts = Experts(attached, weights, connection, self._pool)  # It has none, but they keep the arena.
        resources.callback(self._experts.close)
        layout = KVLayout(weights.is_quantised)
        self._tower = TOWERS[self._config.kind](self._config, Parts(weights, self._experts, layout))
        shape = StateShape(layout.encoding, layout.block_bytes, 0, protocol.Windows(), 0)
        self._kv = KVSpace(connection, threading.RLock(), self.identity, shape)
        self.gpus = None
        if attached.cards:
            from colibri_client.gpu.backend import Gpus

            self.gpus = Gpus(connection, self._experts, self._kv, self._pool, self._record)
            resources.callback(self.gpus.close)
            self.gpus.open(attached, False, layout.encoding)

    def _record(self, shape: BatchShape) -> Recorded:
        ops = OpList(shape.tokens, 0, has_images=True)
        return Recorded(ops, self._tower.record(ops))

    def _lower(self, ops: OpList) -> Lowering:
        return Lowering(ops, self._experts.arena_address, 0, self._experts.add_steps)

    def embed(self, pixels: Pixels, check: Callable[[], None] | None = None) -> Floats2D:
        """A row for each token, row by row. `check` may raise, to give up."""
        side, dim = self._config.merge, self._config.dim
        rows, columns = (length // self._config.patch for length in pixels.shape[:2])
        states = self._compute_patches(pixels, ImageSpan(0, rows, columns), check)[:, :dim]
        by_token = states.reshape(rows // side, side, columns // side, side, dim).swapaxes(1, 2)
        embeddings = self._project(self._tower.merge(by_token.reshape(-1, side * side, dim)))
        self._connection.check_alive()  # or the weights may have been freed
        if not np.isfinite(embeddings).all():
            raise ColibriError("its weights give numbers that are not finite")
        return embeddings

    def _compute_patches(self, pixels: Pixels, image: ImageSpan, check: Callable[[], None] | None) -> Floats2D:
        def run(program: Program) -> None:
            self._pool.run(program, check)

        shape = BatchShape(image.stop, 0, 0, has_images=True)
        with Sequence(self._kv) as sequence:
            sequence.images = Images([image])
            try:
                sequence.reserve(image.stop)
            except ColibriError as error:
                advice = "Give it more --ram, or set a lower image_tokens"
                raise ColibriError(f"the daemon has no room for the state of {image.stop} patches. {advice}") from error
            given = self._tower.inputs(OpList(image.stop, 0), pixels)
            work = Work([Chunk(sequence, [0] * image.stop, 0)], [Span(sequence, 0, image.stop)], given)
            batch = self.gpus.run(work, shape, run) if self.gpus else None
            if batch is None:
                recorded = self._record(shape)
                batch = Batch.of(self._lower(recorded.ops), recorded)
                batch.fill(work)
                run(batch.lowering.program)
            return batch.logits

    def _project(self, merged: Floats2D) -> Floats2D:
        """On the CPU, since it is a hundredth of the work."""
        tokens, width = merged.shape
        ops = OpList(tokens, 0)
        given = ops.buffer("merged", padded(width))
        embeddings = self._tower.record_projection(ops, given)
        lowering = self._lower(ops)
        lowering.array(given)[:, :width] = merged
        self._pool.run(lowering.program)
        return lowering.array(embeddings)[:, : self._config.output_dim].copy()
