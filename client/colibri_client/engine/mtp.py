"""Drafting with a model's MTP head, and keeping that head's cache in step with the sequence."""

import time

import numpy as np

from colibri_client.engine.engine import Engine
from colibri_client.generation.options import Options
from colibri_client.generation.sampling import sample
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.kv import Sequence


class HeadDrafts:
    def __init__(self, engine: Engine, sequence: Sequence, options: Options, vocabulary: int) -> None:
        self.step_seconds = 0.0
        self._engine, self._sequence, self._options, self._vocabulary = engine, sequence, options, vocabulary
        self._following: list[int] = []

    def follow(self, following: list[int]) -> None:
        """After each pass of the model: the token that really came after each of its tokens that is kept."""
        sequence, self._following = self._sequence, following
        assert sequence.states is not None
        position = len(sequence.tokens) - len(following)
        self._engine.forward_mtp(Chunk(sequence, following, 0), position, sequence.states[: len(following)])

    def draft(self, count: int) -> list[int]:
        """Each guess is sampled with its position's own draw, so a head that agrees with the model picks its token."""
        assert self._sequence.states is not None
        started, first = time.perf_counter(), len(self._sequence.tokens) - 1
        state, tokens = self._sequence.states[len(self._following) - 1 :][:1], self._following[-1:]
        for position in range(first, first + count):
            logits, states = self._engine.forward_mtp(Chunk(self._sequence, tokens[-1:], 1), position, state)
            assert states is not None
            scores = np.nan_to_num(logits[0, : self._vocabulary])  # a damaged head may only guess badly
            state, tokens = states, [*tokens, sample(scores, self._options, position + 2)]
        self.step_seconds += ((time.perf_counter() - started) / count - self.step_seconds) / 4
        return tokens[1:]
