"""Calls that a model writes before it has closed its reasoning. They are calls if no answer follows them."""

import itertools
import re

from colibri_client.chat.messages import Call
from colibri_client.chat.stops import partial_match_start
from colibri_client.chat.tools.parser import ToolCallParser

_NO_TOKEN = -1


class ReasoningCalls:
    """Holds the reasoning back from where a call opens, until the rest of the turn shows what it was."""

    def __init__(self, parser: ToolCallParser) -> None:
        self._parser = parser
        self._before = ""  # white space, and what may be the start of an opening
        self._held: list[tuple[int, str]] = []  # tokens and their text, from the opening on

    def feed(self, token: int, thought: str) -> str:
        """The reasoning that can be shown now."""
        if self._held or token in self._parser.markers:
            self._held.append((token, thought))
            return ""
        text = self._before + thought
        openings = self._parser.openings
        starts = [text.find(each) for each in openings if each in text]
        shown = text[: min(starts) if starts else partial_match_start(text, openings)].rstrip()
        self._before = text[len(shown) :]
        if starts:
            self._held.append((_NO_TOKEN, ""))
        return shown

    def as_reasoning(self) -> str:
        text = self._before + "".join(text for _, text in self._held)
        self._before = ""
        self._held = []
        return text

    def as_calls(self, may_be_drafts: bool) -> tuple[str, list[Call]]:
        """The calls, and the reasoning around them. Calls that the model went on to reason about may be drafts."""
        found = []
        for token, text in [(_NO_TOKEN, self._before), *self._held]:
            # Cut after whatever may end a call, so that text that follows one is found after it.
            parts = [text] if token in self._parser.markers else re.split(r"(?<=[>}\]])", text)
            found += [self._parser.feed(token, part) for part in parts]
        found.append(self._parser.flush(is_cut=False))
        calls = [call for _, some in found for call in some]
        after_calls = itertools.takewhile(lambda each: not each[1], reversed(found))
        if not calls or (may_be_drafts and any(text.strip() for text, _ in after_calls)):
            return self.as_reasoning(), []
        return "".join(text for text, _ in found).rstrip(), calls
