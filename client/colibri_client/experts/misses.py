"""When a layer's experts are not all in memory: asking for them, guessing the next, and reporting the routing.

After a miss the program pauses at every layer, to guess, for as long as that pays.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_client.experts.prefetch import Costs, Guesses, Throttle
from colibri_client.experts.routing_counts import Tally
from colibri_kernels.common.layout import Ints1D, Ints2D
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.program import Program
from colibri_kernels.ops.mixture import Mixture
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

# A batch larger than this takes so long that a look ahead costs nothing beside it.
PROMPT_TOKENS = 16


class LookAhead(NamedTuple):
    program: Program
    guessed: Ints2D  # by the program: each token's experts
    numbers: slice  # of that layer's experts in the model


class Round(NamedTuple):
    """One try at a layer's pending experts."""

    numbers: slice
    words: Ints1D  # their part of the version table
    mixture: Mixture
    claim: Program
    compute: Program
    ahead: LookAhead | None

    @property
    def pending(self) -> set[int]:
        return set((self.mixture.is_pending.nonzero()[0] + self.numbers.start).tolist())

    @property
    def absent(self) -> int:
        return int(np.count_nonzero(self.mixture.is_pending[self.words == 0]))


# For some experts: which are in RAM, and which in VRAM that this client uses.
Whereabouts = Callable[[slice], tuple[NDArray[np.bool_], NDArray[np.bool_]]]


class Misses:
    def __init__(self, experts: int, connection: Connection, pool: Pool, whereabouts: Whereabouts) -> None:
        self.tally, self.guesses, self._throttle, self._costs = Tally(experts), Guesses(), Throttle(), Costs()
        self.retries = 0  # experts that were overwritten while we computed them
        self.waited_seconds = 0.0  # for the daemon's reads, in all
        self.is_looking = np.zeros(1, np.int64)
        self._connection, self._pool, self._whereabouts = connection, pool, whereabouts
        self._has_fetched = False  # in this forward pass, so the daemon may hold something for us
        self._is_crowded = True  # as the daemon last said
        self._is_prompt = False

    @property
    def _may_look(self) -> bool:
        return self._is_prompt or not self._throttle.is_resting

    def on_choice(self, once: Round, compute: Callable[[], None] | None = None) -> None:
        """With a way to `compute` the claimed experts, none is left pending."""
        missed, needed = once.absent, self.guesses.score(once.mixture.is_pending)
        self._costs.reads += missed if needed is None else needed
        self._place(once, missed, once.ahead, compute)

    def on_miss(self, once: Round) -> None:
        missed, self.is_looking[0] = int(once.mixture.absent[0]), self._may_look
        self._costs.reads += missed
        self._place(once, missed, once.ahead if self.is_looking[0] else None)

    def on_overwrite(self, once: Round) -> None:
        self.retries += int(once.mixture.pending[0])
        self._stream(once, [])

    def _look(self, ahead: LookAhead) -> tuple[list[int], bool]:
        """The experts that the next layer is likely to need in RAM, and whether any of them is absent."""
        self._pool.run(ahead.program)
        is_in_ram, is_in_vram = self._whereabouts(ahead.numbers)
        is_absent = ~(is_in_ram | is_in_vram)
        likely = [each for each in self.guesses.choose(ahead.guessed, is_absent) if not is_in_vram[each]]
        return [ahead.numbers.start + each for each in likely], bool(is_absent[likely].any())

    def _place(
        self, once: Round, missed: int, ahead: LookAhead | None, compute: Callable[[], None] | None = None
    ) -> None:
        started = time.perf_counter()
        guessed, is_any_absent = self._look(ahead) if ahead else ([], False)
        if is_any_absent and not missed and not compute:
            self._fetch(once, guessed)  # this layer's experts are held too, or the guesses might push them out
            self._connection.discard_replies()
        if ahead:
            self._costs.looked_seconds += time.perf_counter() - started
        if missed or compute:
            self.tally.missed += missed
            self._stream(once, guessed, compute)

    def _fetch(self, once: Round, guessed: list[int], attempt: int = 0) -> int:
        self.report()
        self._has_fetched, routed = True, self.tally.take_layers(once.numbers.stop)
        return self._connection.send(protocol.Fetch(sorted(once.pending), attempt, guessed, routed))

    def _stream(self, once: Round, guessed: list[int], compute: Callable[[], None] | None = None) -> None:
        """Ask for the layer's pending experts, and compute whichever are here while the others load."""
        waiting, attempt, compute = once.pending, 0, compute or (lambda: self._pool.run(once.compute))
        request, used = self._fetch(once, guessed), set[int]()
        while waiting:
            self._pool.run(once.claim)
            if claimed := int(once.mixture.ready[0]):
                compute()
                done = waiting - once.pending
                waiting, used = waiting - done, used | done
                self.retries += claimed - len(done)
            elif not self._wait(request):
                attempt += 1
                request = self._fetch(once, guessed, attempt)
            if used and self._is_crowded:
                self._connection.send(protocol.Release(sorted(used)))
                used = set()
        self._connection.discard_replies()

    def _wait(self, request: int) -> bool:
        """False if our holds have expired."""
        started = time.perf_counter()
        answer = self._connection.receive(request)
        waited = time.perf_counter() - started
        self._costs.waited_seconds += waited
        self.waited_seconds += waited
        self._is_crowded = not isinstance(answer, protocol.Landed) or answer.is_crowded
        return isinstance(answer, protocol.Landed)

    def begin_forward(self, tokens: int) -> None:
        self.tally.begin(tokens)
        self.guesses.forget()
        self._costs, self._is_prompt = Costs(), tokens > PROMPT_TOKENS
        self.is_looking[0] &= self._may_look

    def end_forward(self) -> None:
        if rest := self.tally.end():
            self._connection.send(rest)
        elif self.tally.is_due:
            self.report()
        if not self._is_prompt:
            self._throttle.note(self._costs)
        self.is_looking[0] = self._costs.reads > 0

    def end_draft(self) -> None:
        """In place of `end_forward`, after a pass of the MTP layer."""
        if self.tally.counts.any() and (routed := self.tally.end(is_draft=True)):
            self._connection.send(routed)

    def let_go(self) -> None:
        """After every forward pass, whether or not it was finished."""
        if self._has_fetched:
            self._has_fetched = False
            with suppress(ColibriError):
                self._connection.send(protocol.Release())

    def report(self) -> None:
        if earlier := self.tally.take_earlier():
            self._connection.send(earlier)
