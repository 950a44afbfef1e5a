"""Ending a model's reasoning once it has used the tokens that the caller allows for it."""

import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.message_format import Header, MessageFormat, MessageTracker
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


class MessageBudget:
    """The same for a turn of messages, where the model must also be kept from beginning to reason again."""

    def __init__(self, tokenizer: Tokenizer, message_format: MessageFormat, tokens: int, has_grammar: bool) -> None:
        self._tracker = MessageTracker(message_format, tokenizer.control_tokens)
        self._decode = tokenizer.text_stream()
        self._end = tokenizer.control_tokens[message_format.end]
        self._label = tokenizer.encode_rendered(message_format.reasoning_label)[0]
        self._before_label = message_format.before_label
        self._tokens_left = tokens
        self._has_grammar = has_grammar
        self._has_reasoned = self._is_within_character = False

    @property
    def _is_reasoning(self) -> bool:
        return self._tracker.header == Header(is_reasoning=True)

    def limited(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        # A grammar lets no message end within a character, so there would be no token left to choose.
        if self._tokens_left > 0 or (self._has_grammar and self._is_within_character):
            return logits
        if self._is_reasoning:
            return _only(self._end, logits)
        if self._has_reasoned and self._tracker.header_text.endswith(self._before_label):
            logits = logits.copy()
            logits[self._label] = -np.inf
        return logits

    def count(self, token: int) -> None:
        was_reasoning = self._is_reasoning
        self._tokens_left -= was_reasoning
        self._has_reasoned |= was_reasoning
        text = self._tracker.feed(token, self._decode(token))
        self._is_within_character = was_reasoning and self._is_reasoning and not text


def budget_for(tokenizer: Tokenizer, prompt: list[int], options: Options) -> ReasoningBudget | MessageBudget:
    if tokenizer.message_format and not options.raw and options.reasoning_budget is not None:
        return MessageBudget(tokenizer, tokenizer.message_format, options.reasoning_budget, bool(options.grammar))
    return ReasoningBudget(tokenizer, prompt, options)
