"""The seam between routing and expert storage: union, place, overlap and learn. Model code sees none of it.

When all of a layer's experts are resident, the recorded steps run through with no Python and no message. Otherwise
the program pauses, and `_stream` finishes the layer. After a miss it pauses at every layer, to guess the next one's
experts, for as long as that pays. With a GPU it pauses at every layer too, and the GPU works while the CPU does.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from colibri_client.gpu import vram as gpu
from colibri_client.gpu.race import LONG_PROMPT_TOKENS, Race
from colibri_client.guessing import Costs, Guesses, Throttle
from colibri_client.tally import Tally
from colibri_client.weights import Weights, find_matrix
from colibri_kernels.layout import MATRIX_WORDS, Floats2D, Ints1D, Ints2D, Ints3D
from colibri_kernels.mixture import Mixture
from colibri_kernels.pool import Pool
from colibri_kernels.program import Program
from colibrid import protocol
from colibrid.connection import Connection
from colibrid.errors import ColibriError

# A batch larger than this takes so long that a look ahead costs nothing beside it.
PROMPT_TOKENS = 16


class ExpertLayer(NamedTuple):
    numbers: slice  # of its experts in the model
    matrices: Ints3D


class LookAhead(NamedTuple):
    program: Program
    guessed: Ints2D  # by the program: each token's experts
    layer: ExpertLayer


class _Round(NamedTuple):
    """One try at a layer's pending experts."""

    layer: ExpertLayer
    words: Ints1D  # its part of the version table
    mixture: Mixture
    claim: Program
    compute: Program
    verify: Program  # the end of `compute`
    on_gpu: gpu.Layer


class Experts:
    def __init__(self, attached: protocol.Attached, weights: Weights, connection: Connection, pool: Pool) -> None:
        placed = attached.experts
        self.tally, self.guesses, self.throttle, self.costs = Tally(len(placed)), Guesses(), Throttle(), Costs()
        self.retries = 0  # experts that were overwritten while we computed them
        self.waited_seconds = 0.0  # for the daemon's reads, in all
        self._placed, self._connection, self._pool = placed, connection, pool
        self._numbers: dict[int, list[int]] = {}  # by layer
        for number, expert in enumerate(placed):
            self._numbers.setdefault(expert.layer, []).append(number)
        self._arena = weights.arena  # the one reference that keeps it mapped, once the model is built
        self._is_looking = np.zeros(1, np.int64)
        self._has_fetched = False  # in this forward pass, so the daemon may hold something for us
        self._is_crowded = True  # as the daemon last said
        self._is_prompt = False
        words = self._arena.view(np.int64)[len(placed) : 2 * len(placed)]
        self.vram = gpu.Vram(attached.cards, placed, words, lambda: connection.tell(protocol.LeaveVram()))
        self._races: defaultdict[int, Race] = defaultdict(Race)  # by the bits in a batch's size

    def __contains__(self, layer: int) -> bool:
        return layer in self._numbers

    def layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> ExpertLayer:
        numbers = self._numbers.get(layer, [])
        if len(numbers) != count:
            raise ColibriError(f"layer {layer} has {len(numbers)} experts, but config.json calls for {count}")
        shapes = {"gate": (hidden_dim, model_dim), "up": (hidden_dim, model_dim), "down": (model_dim, hidden_dim)}
        described = np.zeros((count, len(shapes), MATRIX_WORDS), np.int64)
        for index, number in enumerate(numbers):
            matrices = self._placed[number].matrices
            if index and matrices == self._placed[number - 1].matrices:  # as most are, and there may be 20,000
                described[index] = described[index - 1]
                continue
            try:
                described[index] = [find_matrix(matrices, name, *shape).describe() for name, shape in shapes.items()]
            except ColibriError as error:
                raise ColibriError(f"in expert {index} of layer {layer}, {error}") from error
        return ExpertLayer(slice(numbers[0], numbers[-1] + 1), described)

    @property
    def share_in_memory(self) -> float:
        count = len(self._placed)
        return float(np.mean((self._arena.view(np.int64)[:count] != 0) | self.vram.holds(0, count)))

    @property
    def _may_look(self) -> bool:
        return self._is_prompt or not self.throttle.is_resting

    def _words(self, layer: ExpertLayer) -> Ints1D:
        return self._arena.view(np.int64)[layer.numbers]

    def record(
        self, program: Program, layer: ExpertLayer, mixture: Mixture, activations: Floats2D, ahead: LookAhead | None
    ) -> None:
        """After these steps, `mixture` holds the output of every expert that it chose."""
        words = self._words(layer)
        once = _Round(
            layer, words, mixture, Program(), Program(), Program(), gpu.Layer(layer.numbers.start, mixture, activations)
        )
        mixture.claim(once.claim, words)
        mixture.compute(once.compute, self._arena.ctypes.data, layer.matrices, activations)
        mixture.verify(once.verify, words)
        once.compute.extend(once.verify)

        def on_choice() -> None:
            missed, needed = _absent(once), self.guesses.score(mixture.is_pending)
            self.costs.reads += missed if needed is None else needed
            self._place(once, missed, ahead)

        def on_miss() -> None:
            self._is_looking[0] = self._may_look
            self.costs.reads += int(mixture.absent[0])
            self._place(once, int(mixture.absent[0]), ahead if self._is_looking[0] else None)

        def on_overwrite() -> None:
            self.retries += int(mixture.pending[0])
            self._stream(once, [])

        on_cpu = Program()
        on_cpu.extend(once.claim)
        on_cpu.pause_if(mixture.absent, on_miss)
        on_cpu.extend(once.compute)
        on_cpu.pause_if(mixture.pending, on_overwrite)

        def with_gpu() -> None:
            with self.vram.computing(once.on_gpu):
                if len(activations) >= LONG_PROMPT_TOKENS and self.vram.can_carry(once.on_gpu):
                    self._race(once, self._races[len(activations).bit_length()], ahead)
                elif self._is_looking[0]:
                    on_choice()
                if mixture.pending[0]:
                    self._pool.run(on_cpu)
            if mixture.pending[0]:
                self._pool.run(on_cpu)

        mixture.union(program, self.tally.counts[layer.numbers])
        if self.vram:
            program.pause_if(mixture.pending, with_gpu)
        else:
            program.pause_if(self._is_looking, on_choice)
            program.extend(on_cpu)

    def _race(self, once: _Round, race: Race, ahead: LookAhead | None) -> None:
        """Finish the pending experts of a long prompt, on the GPU or the CPU, and time that apart from the drives."""
        [pending] = once.mixture.is_pending.nonzero()
        if not len(pending):
            return
        is_carried, missed, seconds = race.should_carry(), _absent(once), 0.0

        def compute() -> None:
            nonlocal seconds
            started = time.perf_counter()
            is_done = is_carried and self.vram and self.vram.carry(once.on_gpu, self._arena.ctypes.data)
            self._pool.run(once.verify if is_done else once.compute)
            seconds += time.perf_counter() - started

        self.guesses.score(once.mixture.is_pending)
        self.costs.reads += missed
        self.tally.missed += missed
        self._stream(once, self._look(ahead)[0] if ahead else [], compute)
        race.note(is_carried, seconds, len(once.mixture.seats_of(pending)[0]))

    def _look(self, ahead: LookAhead) -> tuple[list[int], bool]:
        """The experts that the next layer is likely to need in RAM, and whether any of them is absent."""
        self._pool.run(ahead.program)
        first, words = ahead.layer.numbers.start, self._words(ahead.layer)
        is_in_vram = self.vram.holds(first, len(words))
        is_absent = (words == 0) & ~is_in_vram
        likely = [each for each in self.guesses.choose(ahead.guessed, is_absent) if not is_in_vram[each]]
        return [first + each for each in likely], bool(is_absent[likely].any())

    def _place(self, once: _Round, missed: int, ahead: LookAhead | None) -> None:
        started = time.perf_counter()
        guessed, is_any_absent = self._look(ahead) if ahead else ([], False)
        if is_any_absent and not missed:
            self._fetch(once, guessed)  # this layer's experts are held too, or the guesses might push them out
            self._connection.discard_replies()
        if ahead:
            self.costs.looked_seconds += time.perf_counter() - started
        if missed:
            self.tally.missed += missed
            self._stream(once, guessed)

    def _fetch(self, once: _Round, guessed: list[int], attempt: int = 0) -> int:
        self.report()
        self._has_fetched, routed = True, self.tally.take_layers(once.layer.numbers.stop)
        return self._connection.send(protocol.Fetch(sorted(_pending(once)), attempt, guessed, routed))

    def _stream(self, once: _Round, guessed: list[int], compute: Callable[[], None] | None = None) -> None:
        """Ask for the layer's pending experts, and compute whichever are here while the others load."""
        waiting, attempt, compute = _pending(once), 0, compute or (lambda: self._pool.run(once.compute))
        request, used = self._fetch(once, guessed), set[int]()
        while waiting:
            self._pool.run(once.claim)
            if claimed := int(once.mixture.ready[0]):
                compute()
                done = waiting - _pending(once)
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
        self.costs.waited_seconds += waited
        self.waited_seconds += waited
        self._is_crowded = not isinstance(answer, protocol.Landed) or answer.is_crowded
        return isinstance(answer, protocol.Landed)

    def begin_forward(self, tokens: int) -> None:
        self.tally.begin(tokens)
        self.guesses.forget()
        self.costs, self._is_prompt = Costs(), tokens > PROMPT_TOKENS
        self._is_looking[0] &= self._may_look

    def end_forward(self) -> None:
        if rest := self.tally.end():
            self._connection.send(rest)
        elif self.tally.is_due:
            self.report()
        if not self._is_prompt:
            self.throttle.note(self.costs)
        self._is_looking[0] = self.costs.reads > 0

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

    def close(self) -> None:
        """Unmaps the arena, as soon as no program uses it."""
        self.vram.close()
        del self._arena


def _pending(once: _Round) -> set[int]:
    return set((once.mixture.is_pending.nonzero()[0] + once.layer.numbers.start).tolist())


def _absent(once: _Round) -> int:
    return int(np.count_nonzero(once.mixture.is_pending[once.words == 0]))
