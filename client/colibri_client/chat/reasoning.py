"""Telling a model's reasoning from its answer, by the tokens that it wraps the reasoning in."""

from colibri_client.chat.tokenizer import Tokenizer

# The opening token, the closing one, and the label that follows the first.
REASONING_MARKERS = (("[THINK]", "[/THINK]", ""), ("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought"))
_OPENED_WITHIN = 16  # tokens from the prompt's end, where a template opens the reasoning for the model


class ReasoningParser:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], is_raw: bool) -> None:
        self.is_raw = is_raw
        controls = tokenizer.control_tokens
        self.opening: int | None = None
        self.closing: int | None = None
        self._label = ""
        for opening, closing, label in () if is_raw else REASONING_MARKERS:
            if opening in controls and closing in controls:
                self.opening = controls[opening]
                self.closing = controls[closing]
                self._label = label
        control_tokens = set(controls.values())
        last = next((token for token in reversed(prompt[-_OPENED_WITHIN:]) if token in control_tokens), -1)
        self.is_open = last == self.opening
        self.may_open = self.opening is not None and last not in (self.opening, self.closing)
        self._held = ""  # white space that an opening may follow, or the start of the label
        self._has_answered = self._is_after_marker = self._is_label_due = False

    def split(self, token: int, text: str) -> tuple[str, str]:
        """A token's text as reasoning and as answer. Markers, and the space around an opening, are neither."""
        if token == (self.closing if self.is_open else self.opening) and not self._has_answered:
            thought, _ = self.flush()
            self.is_open = not self.is_open
            self._is_after_marker = True
            self._is_label_due = self.is_open
            return thought, ""
        text = self._held + text
        self._held = ""
        if self._is_label_due:
            if self._label.startswith(text) and text != self._label:
                self._held = text
                return "", ""
            text = text.removeprefix(self._label)
            self._is_label_due = False
        if self._is_after_marker:
            text = text.lstrip()
            self._is_after_marker = not text
        if self.is_open:
            return text, ""
        self._has_answered |= bool(text.strip())
        if self.opening is not None and not self._has_answered:
            self._held = text
            text = ""
        return "", text

    def flush(self) -> tuple[str, str]:
        held = self._held
        self._held = ""
        return (held, "") if self.is_open else ("", held)
