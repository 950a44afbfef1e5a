"""Drafting with a model's MTP head, and keeping that head's cache in step with the sequence."""

import time

import numpy as np

from colibri_client.engine.engine import Engine
from colibri_client.generation.options import Options
from colibri_client.generation.sampling import sample
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.sequence import Sequence


class HeadDrafts:
    def __init__(self, engine: Engine, sequence: Sequence, options: Options, vocabulary: int) -> None:
        self.step_seconds = 0.0
        self._engine = engine
        self._sequence = sequence
        self._options = options
        self._vocabulary = vocabulary
        self._following: list[int] = []

    def follow(self, following: list[int]) -> None:
        """Update the head's cache after a pass. `following` has the next token for each token that was kept."""
        sequence = self._sequence
        self._following = following
        assert sequence.states is not None
        position = len(sequence.tokens) - len(following)
        self._engine.forward_mtp(Chunk(sequence, following, 0), position, sequence.states[: len(following)])

    def draft(self, count: int) -> list[int]:
        """Draft `count` tokens.

        Each is sampled with its position's own random draw, so a head that agrees with the model picks the model's
        token.
        """
        assert self._sequence.states is not None
        started = time.perf_counter()
        first = len(self._sequence.tokens) - 1
        state = self._sequence.states[len(self._following) - 1 :][:1]
        tokens = self._following[-1:]
        for position in range(first, first + count):
            logits, states = self._engine.forward_mtp(Chunk(self._sequence, tokens[-1:], 1), position, state)
            assert states is not None
            scores = np.nan_to_num(logits[0, : self._vocabulary])  # a damaged head may only draft badly
            tokens.append(sample(scores, self._options, position + 2))
            state = states
        self.step_seconds += ((time.perf_counter() - started) / count - self.step_seconds) / 4
        return tokens[1:]
