"""Ending a model's reasoning once it has used the tokens that the caller allows for it."""

import numpy as np
from numpy.typing import NDArray

from colibri_client.chat import harmony
from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.options import Options


def _only(token: int | None, logits: NDArray[np.float32]) -> NDArray[np.float32]:
    forced = np.full_like(logits, -np.inf)
    forced[token] = 0
    return forced


class ReasoningBudget:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: Options) -> None:
        brackets = ReasoningParser(tokenizer, prompt, options.raw)
        self._opening = brackets.opening
        self._closing = brackets.closing
        self._is_open = brackets.is_open
        self._tokens_left = options.reasoning_budget

    def limited(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The same logits, or ones that leave only the closing token to choose."""
        if not self._is_open or self._tokens_left is None or self._tokens_left > 0:
            return logits
        return _only(self._closing, logits)

    def count(self, token: int) -> None:
        if token == self._closing:
            self._is_open = False
        elif not self._is_open:
            self._is_open = token == self._opening
        elif self._tokens_left is not None:
            self._tokens_left -= 1


class HarmonyBudget:
    """The same for Harmony, where the model must also be kept from opening the channel for reasoning again."""

    def __init__(self, tokenizer: Tokenizer, tokens: int) -> None:
        self._channels = harmony.Channels(tokenizer.control_tokens)
        self._decode = tokenizer.decode
        self._end = tokenizer.control_tokens[harmony.END]
        self._analysis = tokenizer.encode_plain("analysis")[0]
        self._tokens_left = tokens
        self._has_reasoned = False

    @property
    def _is_reasoning(self) -> bool:
        return self._channels.header == harmony.Header(is_analysis=True, recipient=None)

    def limited(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._tokens_left > 0:
            return logits
        if self._is_reasoning:
            return _only(self._end, logits)
        if self._has_reasoned and self._channels.header_text.endswith(harmony.CHANNEL):
            logits = logits.copy()
            logits[self._analysis] = -np.inf
        return logits

    def count(self, token: int) -> None:
        self._tokens_left -= self._is_reasoning
        self._has_reasoned |= self._is_reasoning
        self._channels.feed(token, self._decode([token]))


def budget_for(tokenizer: Tokenizer, prompt: list[int], options: Options) -> ReasoningBudget | HarmonyBudget:
    if tokenizer.is_harmony and not options.raw and options.reasoning_budget is not None:
        return HarmonyBudget(tokenizer, options.reasoning_budget)
    return ReasoningBudget(tokenizer, prompt, options)
