"""Formats in which a turn is a series of messages, each with a header that says if it is reasoning, text or a call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple


class Header(NamedTuple):
    is_reasoning: bool = False
    recipient: str | None = None  # the tool that a call is for. It is empty if only the call's text names that


class MessageFormat(ABC):
    start: ClassVar[str]
    end: ClassVar[str]  # of a message, and never of the turn
    header_ends: ClassVar[tuple[str, ...]]  # a message's text follows one of these
    restarts: ClassVar[tuple[str, ...]]  # within a text, these show that the model has gone on to the next header
    optional: ClassVar[tuple[str, ...]] = ()  # other markers of a header, which a vocabulary may lack
    reasoning_label: ClassVar[str]  # makes a message reasoning
    before_label: ClassVar[str] = ""  # what a header ends with where the label comes next
    no_reasoning: ClassVar[str]  # an empty message of reasoning, for the end of a prompt
    model_opens_turn: ClassVar[bool] = False  # it writes the first `start` itself, so a prompt must not

    @property
    def markers(self) -> set[str]:
        return {self.start, self.end, *self.header_ends, *self.restarts}

    @abstractmethod
    def header(self, text: str) -> Header:
        """`text` has its markers spelled out."""

    @abstractmethod
    def split_unended(self, text: str, is_cut: bool) -> tuple[Header, str]:
        """The header and the text of a message that has no marker between them, or no header."""


class MessageTracker:
    """Follows a turn token by token, and says what each belongs to."""

    def __init__(self, message_format: MessageFormat, controls: Mapping[str, int]) -> None:
        self._format = message_format
        markers = (*message_format.markers, *message_format.optional)
        self._markers = {controls[each]: each for each in markers if each in controls}
        self.header: Header | None = None  # of the message whose text is being written
        self.header_text = ""  # so far, while there is no such message

    def feed(self, token: int, text: str) -> str:
        """Return the part of the token's text that is a message's own."""
        marker = self._markers.get(token)
        if marker in (self._format.start, self._format.end):
            self.header = None
            self.header_text = ""
        elif self.header and marker not in self._format.restarts:
            return "" if marker else text
        elif marker in self._format.header_ends:
            self.header = self._format.header(self.header_text + marker)
            self.header_text = ""
        else:
            self.header = None
            self.header_text += marker or text
        return ""
