"""Holding an answer to a grammar. Reasoning is free, and so is the white space that is not shown before the answer."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.grammar.matcher import Matcher

_MAX_LINE_BREAKS = 2  # tokens, on either side of the reasoning. With no limit a model could pad for ever


def _dropped_space(tokenizer: Tokenizer) -> int | None:
    """The token for a space, if the decoder drops one from the start of a text, as SentencePiece's does."""
    space = tokenizer.guidance.tokenize_str(" ")
    if len(space) == 1 and tokenizer.text_stream(is_continuing=False)(space[0]) == "":
        return space[0]
    return None


class _CallsInReasoning:
    """Follows the calls that a model writes while it reasons. They may end the turn only if the grammar allows them."""

    def __init__(self, start: Matcher, markers: Collection[int], end: int) -> None:
        self._start = start
        self._markers = markers
        self._end = end
        self._matcher: Matcher | None = None
        self._is_within_calls = self._is_broken = False

    @property
    def are_valid(self) -> bool:
        return self._matcher is not None and not self._is_broken and bool(self._matcher.allowed()[self._end])

    def accept(self, token: int) -> None:
        is_marker = token in self._markers
        if self._is_broken or not (is_marker or self._is_within_calls):
            return
        self._matcher = self._matcher or self._start.copy()
        self._is_within_calls = bool(self._matcher.allowed()[token])
        if self._is_within_calls:
            self._matcher.accept(token)
        else:  # after a whole call it may go on reasoning
            self._is_broken = is_marker or not self.are_valid


class Constraint:
    """`markers` are the tokens of the family's tool calls, if the answer may have any."""

    def __init__(
        self, grammar: str, tokenizer: Tokenizer, reasoning: ReasoningParser, markers: Collection[int] = ()
    ) -> None:
        guidance = self._guidance = tokenizer.guidance
        self._after_space: Matcher | None = None  # for the first token, should it begin with a space that is dropped
        if reasoning.is_raw or reasoning.is_open or (space := _dropped_space(tokenizer)) is None:
            self._start = Matcher.compile(grammar, guidance)
        else:
            self._after_space = Matcher.compile(f'start: " " %lark {{\n{grammar}\n}}', guidance)
            self._start = self._after_space.copy()
            self._start.accept(space)
            self._start.allowed("bad grammar")
        self._matcher = self._start.copy()
        self._ends = [token for token in tokenizer.end_tokens if token < tokenizer.size]
        self._calls = _CallsInReasoning(self._start, markers, guidance.eos_token)

        self._opening = reasoning.opening
        self._closing = reasoning.closing
        self._is_reasoning = reasoning.is_open
        self._may_open = reasoning.may_open
        self._has_reasoned = self._has_answered = False
        spellings = map(guidance.tokenize_str, ("\n", "\n\n"))
        self._line_breaks = [tokens[0] for tokens in spellings if len(tokens) == 1]
        self._line_breaks_left = 0 if reasoning.opening is None else _MAX_LINE_BREAKS
        self.is_padding = False  # whether the last token was a line break that the grammar didn't count

    @property
    def allows_calls_in_reasoning(self) -> bool:
        return self._calls.are_valid

    def _begins_with_space(self, token: int) -> bool:
        return self._guidance.decode_bytes([token]).startswith(b" ")

    def allowed(self) -> NDArray[np.bool_]:
        if self._is_reasoning:
            mask = np.ones(self._guidance.vocab_size, np.bool_)
            mask[self._ends] = self._calls.are_valid
            return mask
        mask = self._matcher.allowed().copy()
        if self._has_answered:
            return mask
        if self._after_space:
            mask[list(filter(self._begins_with_space, np.flatnonzero(mask).tolist()))] = False
            mask |= self._after_space.allowed()
        if self._may_open:
            mask[self._opening] = True
        if self._line_breaks_left:
            mask[self._line_breaks] = True
        mask[self._ends] |= self._calls.are_valid
        return mask

    def accept(self, token: int) -> None:
        self.is_padding = False
        if self._is_reasoning:
            self._accept_reasoning(token)
        elif self._has_answered:
            self._matcher.accept(token)
        else:
            self._accept_before_answer(token)
        self._after_space = None

    def _accept_reasoning(self, token: int) -> None:
        if token == self._closing:
            self._is_reasoning = False
            self._has_reasoned = True
            self._line_breaks_left = _MAX_LINE_BREAKS
        elif token not in self._ends:
            self._calls.accept(token)

    def _accept_before_answer(self, token: int) -> None:
        is_line_break = self._line_breaks_left > 0 and token in self._line_breaks
        if self._may_open and token == self._opening:
            self._is_reasoning = True
            self._may_open = False
            self._matcher = self._start.copy()  # any white space so far was not the answer's after all
        elif is_line_break and (self._has_reasoned or not self._matcher.allowed()[token]):
            self.is_padding = True
            self._line_breaks_left -= 1
        elif token not in self._ends or not self._calls.are_valid:
            if self._after_space and self._begins_with_space(token):
                self._matcher = self._after_space
            self._matcher.accept(token)
            self._has_answered = not self._guidance.decode_bytes([token]).isspace()

    def forced(self) -> list[int]:
        """The tokens that are sure to be chosen next."""
        return self._matcher.forced() if self._has_answered else []

    @property
    def is_complete(self) -> bool:
        """Only the end of the turn could follow, and that isn't worth a forward pass."""
        return not self._is_reasoning and self._matcher.is_complete
