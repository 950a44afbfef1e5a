"""The seam between routing and expert storage: union, place, overlap and learn. Model code sees none of it.

When all of a layer's experts are resident, the recorded steps run through with no Python and no message. Otherwise
the program pauses, and `_stream` finishes the layer.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from colibri_client.weights import Weights, check_shape
from colibri_kernels.layout import Floats2D, Ints3D
from colibri_kernels.mixture import Mixture
from colibri_kernels.ops import Matrix
from colibri_kernels.pool import Pool
from colibri_kernels.program import Program
from colibrid import protocol
from colibrid.connection import Connection
from colibrid.errors import ColibriError

# While nothing misses, the daemon has nothing to decide, and a report can wait this many tokens.
REPORT_TOKENS = 16


class ExpertLayer(NamedTuple):
    numbers: slice  # of its experts in the model
    matrices: Ints3D


class _Round(NamedTuple):
    """One try at a layer's pending experts."""

    layer: ExpertLayer
    mixture: Mixture
    claim: Program
    compute: Program


class Experts:
    def __init__(
        self, placed: list[protocol.PlacedExpert], weights: Weights, connection: Connection, pool: Pool
    ) -> None:
        self.hits = self.misses = 0
        self.retries = 0  # experts that were overwritten while we computed them
        self._placed, self._connection, self._pool = placed, connection, pool
        self._arena = weights.arena  # the one reference that keeps it mapped, once the model is built
        self._tally = np.zeros(len(placed), np.int64)  # of the forward pass that is running
        self._missed = 0
        self._unreported = np.zeros(len(placed), np.int64)
        self._unreported_tokens = self._reported_hits = self._reported_misses = 0

    def layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> ExpertLayer:
        numbers = [number for number, expert in enumerate(self._placed) if expert.layer == layer]
        if len(numbers) != count:
            raise ColibriError(f"layer {layer} has {len(numbers)} experts, but config.json calls for {count}")
        shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
        described = []
        for number in numbers:
            for name, shape in shapes.items():
                placed = self._placed[number].matrices[name]
                check_shape(f"the {name} matrix of an expert in layer {layer}", placed, shape)
                described.append(Matrix(placed.encoding, placed.offset, *shape).describe())
        return ExpertLayer(slice(numbers[0], numbers[-1] + 1), np.array(described, np.int64).reshape(count, 3, 4))

    def record(self, program: Program, layer: ExpertLayer, mixture: Mixture, activations: Floats2D) -> None:
        """After these steps, `mixture` holds the output of every expert that it chose."""
        once = _Round(layer, mixture, Program(), Program())
        words = self._arena.view(np.int64)[layer.numbers]
        mixture.claim(once.claim, words)
        mixture.compute(once.compute, self._arena.ctypes.data, layer.matrices, activations)
        mixture.verify(once.compute, words)

        def on_miss() -> None:
            self._missed += int(mixture.absent[0])
            self._stream(once)

        def on_overwrite() -> None:
            self.retries += int(mixture.pending[0])
            self._stream(once)

        mixture.union(program, self._tally[layer.numbers])
        program.extend(once.claim)
        program.pause_if(mixture.absent, on_miss)
        program.extend(once.compute)
        program.pause_if(mixture.pending, on_overwrite)

    def _stream(self, once: _Round) -> None:
        """Ask for the layer's pending experts, and compute whichever are here while the others load."""
        mixture, connection = once.mixture, self._connection

        def pending() -> set[int]:
            return set((np.flatnonzero(mixture.is_pending) + once.layer.numbers.start).tolist())

        waiting, attempt = pending(), 0
        request = connection.send(protocol.Fetch(sorted(waiting)))
        try:
            while waiting:
                self._pool.run(once.claim)
                if claimed := int(mixture.ready[0]):
                    self._pool.run(once.compute)
                    done = waiting - pending()
                    waiting -= done
                    self.retries += claimed - len(done)
                    connection.send(protocol.Release(sorted(done)))
                elif isinstance(connection.receive(request), protocol.Expired):
                    attempt += 1
                    request = connection.send(protocol.Fetch(sorted(waiting), attempt))
        finally:
            if waiting:
                with suppress(ColibriError):
                    connection.send(protocol.Release())
        connection.discard_replies()

    def begin_forward(self) -> None:
        self._tally.fill(0)
        self._missed = 0

    def end_forward(self, tokens: int) -> None:
        self.misses += self._missed
        self.hits += int(np.count_nonzero(self._tally)) - self._missed
        self._unreported += self._tally
        self._unreported_tokens += tokens
        if self._missed or self._unreported_tokens >= REPORT_TOKENS:
            self.report()

    def report(self) -> None:
        if self._unreported_tokens:
            chosen = np.flatnonzero(self._unreported)
            routing = (self._unreported_tokens, chosen.tolist(), self._unreported[chosen].tolist())
            outcome = (self.hits - self._reported_hits, self.misses - self._reported_misses)
            self._connection.send(protocol.Routed(*routing, *outcome))
            self._unreported.fill(0)
            self._unreported_tokens, self._reported_hits, self._reported_misses = 0, self.hits, self.misses

    def close(self) -> None:
        """Unmaps the arena, as soon as no program uses it."""
        del self._arena
