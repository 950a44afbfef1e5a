"""When a layer's experts are not all in memory: fetching them, prefetching the next layer's, and reporting routing.

After a miss the program pauses at every layer to predict the next layer's experts, for as long as that saves time.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.prefetch import PassCosts, Predictor, PrefetchThrottle
from colibri_client.experts.routing_counts import RoutingCounts
from colibri_kernels.common.layout import PENDING, READY, Ints1D, Ints2D
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.cpu.steps.mixture import Mixture
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.signals import Signals

# A batch larger than this takes so long that prediction costs nothing beside it.
PROMPT_TOKENS = 16
# Even a client that is in nobody's way releases experts this often, or the daemon would take it to have stalled.
RELEASE_SECONDS = 0.1


class Prediction(NamedTuple):
    """A program that predicts a later layer's experts."""

    program: Program
    predicted: Ints2D  # each token's experts, written by the program
    numbers: slice  # that layer's experts' numbers in the whole model
    is_exact: bool  # so it is always worth its time


class LayerPass(NamedTuple):
    """One MoE layer in one batch: the steps that are repeated until none of its experts is pending."""

    numbers: slice
    versions: Ints1D  # its experts' entries in the version table
    mixture: Mixture
    claim: Program
    compute: Program
    prediction: Prediction | None

    @property
    def pending(self) -> set[int]:
        """The numbers of the experts that are still to be computed."""
        return set((self.mixture.is_pending.nonzero()[0] + self.numbers.start).tolist())

    @property
    def absent(self) -> int:
        """How many of the pending experts are not in RAM."""
        return int(np.count_nonzero(self.mixture.is_pending[self.versions == 0]))


# Tells which of these experts are in RAM, and which are in VRAM that this client uses.
Residency = Callable[[slice], tuple[NDArray[np.bool_], NDArray[np.bool_]]]


class Misses:
    def __init__(
        self, experts: int, connection: Connection, signals: Signals, pool: Pool, residency: Residency
    ) -> None:
        self.routing_counts = RoutingCounts(experts)
        self.predictor = Predictor()
        self._throttle = PrefetchThrottle()
        self._costs = PassCosts()
        self.retries = 0  # experts that were overwritten while we computed them
        self.waited_seconds = 0.0  # for the daemon's reads, in all
        self.is_predicting = np.zeros(1, np.int64)  # an array, since compiled code reads it as a pause flag
        self.is_streaming = np.zeros(1, np.int64)  # likewise: whether this pass or the last has had to read
        self._connection = connection
        self._signals = signals
        self._pool = pool
        self._residency = residency
        self._has_fetched = False  # in this forward pass, so we may have leases
        self._is_prompt = False

    @property
    def _may_predict(self) -> bool:
        return self._is_prompt or not self._throttle.is_paused

    def on_routed(self, layer_pass: LayerPass, compute: Callable[[], None] | None = None) -> None:
        """Called after routing, while we predict. If `compute` is given, no expert is left pending."""
        missed = layer_pass.absent
        needed = self.predictor.score(layer_pass.mixture.is_pending)
        self._costs.reads += missed if needed is None else needed
        self._prefetch_and_fetch(layer_pass, missed, layer_pass.prediction, compute)

    def on_miss(self, layer_pass: LayerPass) -> None:
        """Called when `claim` finds that a pending expert is not in RAM."""
        missed = int(layer_pass.mixture.absent[0])
        self.is_predicting[0] = self._may_predict
        self.is_streaming[0] = True
        self._costs.reads += missed
        prediction = layer_pass.prediction
        is_worthwhile = self.is_predicting[0] or (prediction and prediction.is_exact)
        self._prefetch_and_fetch(layer_pass, missed, prediction if is_worthwhile else None)

    def on_overwrite(self, layer_pass: LayerPass) -> None:
        """Called when `verify` finds that an expert was overwritten while we computed it."""
        self.retries += int(layer_pass.mixture.pending[0])
        self._fetch_and_compute(layer_pass, [])

    def _predict(self, prediction: Prediction) -> tuple[list[int], bool]:
        """Return the experts that the next layer is likely to need in RAM, and whether any of them is absent."""
        self._pool.run(prediction.program)
        is_in_ram, is_in_vram = self._residency(prediction.numbers)
        is_absent = ~(is_in_ram | is_in_vram)
        chosen = self.predictor.choose(prediction.predicted, is_absent, prediction.is_exact)
        likely = [each for each in chosen if not is_in_vram[each]]
        return [prediction.numbers.start + each for each in likely], bool(is_absent[likely].any())

    def _prefetch_and_fetch(
        self,
        layer_pass: LayerPass,
        missed: int,
        prediction: Prediction | None,
        compute: Callable[[], None] | None = None,
    ) -> None:
        started = time.perf_counter()
        predicted, is_any_absent = self._predict(prediction) if prediction else ([], False)
        if is_any_absent and not missed and not compute:
            # This leases the current layer's experts too, or the prefetches might evict them.
            self._fetch(layer_pass, predicted)
        if prediction:
            self._costs.prediction_seconds += time.perf_counter() - started
        if missed or compute:
            self.routing_counts.missed += missed
            self._fetch_and_compute(layer_pass, predicted, compute)

    def _fetch(self, layer_pass: LayerPass, predicted: list[int], attempt: int = 0) -> int:
        self.report()
        self._has_fetched = True
        routed = self.routing_counts.take_layers(layer_pass.numbers.stop)
        return self._connection.send(protocol.Fetch(sorted(layer_pass.pending), attempt, predicted, routed))

    def _fetch_and_compute(
        self, layer_pass: LayerPass, predicted: list[int], compute: Callable[[], None] | None = None
    ) -> None:
        """Ask for the layer's pending experts, and compute whichever are here while the others load."""
        counts = layer_pass.mixture.counts.data  # far quicker to read than through NumPy
        attempt = 0
        compute = compute or (lambda: self._pool.run(layer_pass.compute))
        request = self._fetch(layer_pass, predicted)
        unreleased = layer_pass.pending
        release_at = time.monotonic() + RELEASE_SECONDS
        while True:
            signal = self._signals.count
            if len(unreleased) > counts[PENDING] and (self._signals.is_crowded or time.monotonic() > release_at):
                release_at = time.monotonic() + RELEASE_SECONDS
                used = unreleased - layer_pass.pending
                unreleased -= used
                self._connection.send(protocol.Release(sorted(used)))
            if not counts[PENDING]:
                return
            self._pool.run(layer_pass.claim)
            if counts[READY]:
                expected = counts[PENDING] - counts[READY]
                compute()
                self.retries += counts[PENDING] - expected
            elif not self._wait(request, signal):
                attempt += 1
                request = self._fetch(layer_pass, predicted, attempt)

    def _wait(self, request: int, signal: int) -> bool:
        """Wait for the daemon's next signal after this one. Return False if our leases have expired."""
        if self._connection.poll(request):
            return False
        started = time.perf_counter()
        self._pool.rest()
        self._signals.wait(signal)
        waited = time.perf_counter() - started
        self._costs.waited_seconds += waited
        self.waited_seconds += waited
        return True

    def begin_forward(self, tokens: int) -> None:
        self.routing_counts.begin(tokens)
        self.predictor.forget()
        self._costs = PassCosts()
        self._is_prompt = tokens > PROMPT_TOKENS
        self.is_predicting[0] &= self._may_predict

    def end_forward(self) -> None:
        rest = self.routing_counts.end()
        if rest:
            self._connection.send(rest)
        elif self.routing_counts.is_due:
            self.report()
        if not self._is_prompt:
            self._throttle.note(self._costs)
        self.is_predicting[0] = self.is_streaming[0] = self._costs.reads > 0

    def end_draft(self) -> None:
        """Call this in place of `end_forward` after a pass of the MTP layer."""
        if not self.routing_counts.counts.any():
            return
        routed = self.routing_counts.end(is_draft=True)
        if routed:
            self._connection.send(routed)

    def release_leases(self) -> None:
        """Call this after every forward pass, whether or not it finished."""
        if self._has_fetched:
            self._has_fetched = False
            with suppress(ColibriError):
                self._connection.send(protocol.Release())
                self._connection.discard_responses()

    def report(self) -> None:
        """Send the routing counts of the finished passes that the daemon has not heard of."""
        earlier = self.routing_counts.take_earlier()
        if earlier:
            self._connection.send(earlier)
