"""Telling a model's reasoning from its answer, by the tokens that it wraps the reasoning in."""

from colibri_client.generation.tokenizer import Tokenizer

# The opening token, the closing one, and the label that follows the first.
BRACKETS = (("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought"))
_OPENED_WITHIN = 3  # tokens from the prompt's end, where a template opens the reasoning for the model


def without_reasoning(prompt: str) -> str:
    """Some templates open the reasoning even when told not to."""
    ends = (closing for opening, closing, label in BRACKETS if prompt.rstrip().endswith(opening + label))
    return prompt + next(ends, "")


class ReasoningScanner:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], is_raw: bool) -> None:
        self.opening: int | None = None
        self.closing: int | None = None
        self._label = ""
        for opening, closing, label in () if is_raw else BRACKETS:
            if opening in tokenizer.controls and closing in tokenizer.controls:
                self.opening, self.closing, self._label = (
                    tokenizer.controls[opening],
                    tokenizer.controls[closing],
                    label,
                )
        brackets = [token for token in prompt[-_OPENED_WITHIN:] if token in (self.opening, self.closing)]
        self.is_open = brackets[-1:] == [self.opening]
        self.may_open = not brackets
        self._has_answered = self._is_after_bracket = False

    def split(self, token: int, text: str) -> tuple[str, str]:
        """A token's text as reasoning and as answer. Brackets, and the space after them, are neither."""
        if token == (self.closing if self.is_open else self.opening) and not self._has_answered:
            self.is_open, self._is_after_bracket = not self.is_open, True
            return "", ""
        if self._is_after_bracket:
            text = text.removeprefix(self._label if self.is_open else "").lstrip()
            self._is_after_bracket = not text
        self._has_answered |= not self.is_open and bool(text.strip())
        return (text, "") if self.is_open else ("", text)
