"""Ending a model's reasoning once it has used the tokens that the caller allows for it."""

import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.generation.options import Options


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
        only_closing = np.full_like(logits, -np.inf)
        only_closing[self._closing] = 0
        return only_closing

    def count(self, token: int) -> None:
        if token == self._closing:
            self._is_open = False
        elif not self._is_open:
            self._is_open = token == self._opening
        elif self._tokens_left is not None:
            self._tokens_left -= 1
