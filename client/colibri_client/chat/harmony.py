"""Harmony, gpt-oss's format. A turn is a series of messages, each with a header that names its channel.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

A call has `to=functions.NAME` before or after its channel, has JSON for its text, and ends with `<|call|>`.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from colibri_client.chat.messages import Call

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NEXT_MESSAGE = f"{END}{START}assistant"
NO_REASONING = f"{CHANNEL}analysis{MESSAGE}{NEXT_MESSAGE}"
# The models know three efforts.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

# What a header may hold, in order. Where a model leaves out the marker that ends one, the text begins after this.
_HEADER = re.compile(
    r"\s*(?:assistant)?(?: ?to=[^\s<{]+)?"
    r"(?:\s*<\|channel\|>\s*(?:analysis|commentary|final)?(?: ?to=[^\s<{]+)?(?: ?<\|constrain\|>)?(?: ?json\b)?)?\s*"
)
_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "to=", "json")

# Reads a call from the name of its tool and its text. None if that is no call.
ReadCall = Callable[[str, str], list[Call] | None]


def is_harmony(controls: Mapping[str, int]) -> bool:
    return controls.keys() >= {START, CHANNEL, MESSAGE, END}


class Header(NamedTuple):
    is_analysis: bool
    recipient: str | None

    @classmethod
    def of(cls, text: str) -> "Header":
        recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", text)
        is_for_tool = recipient is not None and recipient[1] not in ("assistant", "user")
        is_analysis = re.search(rf"{re.escape(CHANNEL)}\s*analysis", text) is not None
        return cls(is_analysis, recipient[1] if recipient and is_for_tool else None)


class Channels:
    """Follows a turn from the assistant's first header on, and says what each token belongs to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._markers = {controls[each]: each for each in (START, CHANNEL, CONSTRAIN, MESSAGE, END) if each in controls}
        self.header: Header | None = None  # of the message whose text is being written
        self.header_text = ""  # so far, while there is no such message

    def feed(self, token: int, text: str) -> str:
        """Return the part of the token's text that is a message's own."""
        marker = self._markers.get(token)
        if marker in (START, END) or (marker == CHANNEL and self.header):  # a model may leave out the end
            self.header = None
            self.header_text = CHANNEL if marker == CHANNEL else ""
        elif self.header:
            return "" if marker else text
        elif marker == MESSAGE:
            self.header = Header.of(self.header_text)
            self.header_text = ""
        else:
            self.header_text += marker or text
        return ""


class HarmonyParser:
    """From a turn's tokens to its reasoning, its answer and its calls. Without `read_call`, a call is shown as text."""

    def __init__(self, controls: Mapping[str, int], read_call: ReadCall | None) -> None:
        self._channels = Channels(controls)
        self._read_call = read_call
        self._arguments = ""
        self._shown: dict[bool, Header] = {}  # the latest message that gave text, by whether that was reasoning

    @property
    def open_call(self) -> tuple[str, str] | None:
        """The tool that a message is being written to, and its text so far."""
        header = self._channels.header
        return (header.recipient, self._arguments) if header and header.recipient else None

    def feed(self, token: int, text: str) -> tuple[str, str, list[Call]]:
        before = self._channels.header
        unended = self._channels.header_text
        text = self._channels.feed(token, text)
        header = self._channels.header
        if before and header is None:
            return self._finish(before)
        if header is None and not self._channels.header_text.startswith(unended):
            return self._recover(unended, is_cut=False)
        if header and header.recipient:
            self._arguments += text
        elif header and text:
            return self._show(header, text)
        return "", "", []

    def flush(self, is_cut: bool) -> tuple[str, str, list[Call]]:
        """At the end of the turn. A call that was cut is left out."""
        if header := self._channels.header:
            return ("", "", []) if is_cut else self._finish(header)
        return self._recover(self._channels.header_text, is_cut)

    def _recover(self, unended: str, is_cut: bool) -> tuple[str, str, list[Call]]:
        """From a message that has no header, or no marker between that and its text."""
        text = _HEADER.sub("", unended, count=1)
        header = Header.of(unended.removesuffix(text))
        is_half_a_header = is_cut and any(word.startswith(text) for word in _HEADER_WORDS)
        if not text or is_half_a_header or (is_cut and header.recipient):
            return "", "", []
        self._arguments = text
        return self._finish(header)

    def _finish(self, header: Header) -> tuple[str, str, list[Call]]:
        arguments, self._arguments = self._arguments, ""
        if header.recipient and self._read_call and (calls := self._read_call(header.recipient, arguments)):
            return "", "", calls
        return self._show(header, arguments) if arguments else ("", "", [])

    def _show(self, header: Header, text: str) -> tuple[str, str, list[Call]]:
        if self._shown.get(header.is_analysis, header) is not header:
            text = f"\n\n{text}"
        self._shown[header.is_analysis] = header
        return (text, "", []) if header.is_analysis else ("", text, [])
