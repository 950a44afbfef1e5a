"""From the tokens of a turn that is a series of messages, to its reasoning, its answer and its calls."""

from collections.abc import Callable, Mapping

from colibri_client.chat.message_format import Header, MessageFormat, MessageTracker
from colibri_client.chat.messages import Call

# Reads a call from its header's recipient and its text. None if that is no call.
ReadCall = Callable[[str, str], list[Call] | None]


class MessageParser:
    """Without `read_call`, a call is shown as text. A turn that `is_continued` begins within its answer's text."""

    def __init__(
        self,
        message_format: MessageFormat,
        controls: Mapping[str, int],
        read_call: ReadCall | None,
        is_continued: bool = False,
    ) -> None:
        self._format = message_format
        self._tracker = MessageTracker(message_format, controls)
        self._tracker.header = Header() if is_continued else None
        self._read_call = read_call
        self._arguments = ""
        self._shown: dict[bool, Header] = {}  # the latest message that gave text, by whether that was reasoning

    @property
    def open_call(self) -> tuple[str, str] | None:
        """The tool that a message is being written to, and its text so far."""
        header = self._tracker.header
        return (header.recipient, self._arguments) if header and header.recipient is not None else None

    def feed(self, token: int, text: str) -> tuple[str, str, list[Call]]:
        before = self._tracker.header
        unended = self._tracker.header_text
        text = self._tracker.feed(token, text)
        header = self._tracker.header
        if before and header is not before:
            return self._finish(before)
        if header is None and not self._tracker.header_text.startswith(unended):
            return self._recover(unended, is_cut=False)
        if header and header.recipient is not None:
            self._arguments += text
        elif header and text:
            return self._show(header, text)
        return "", "", []

    def flush(self, is_cut: bool) -> tuple[str, str, list[Call]]:
        """At the end of the turn. A call that was cut is left out."""
        if header := self._tracker.header:
            return ("", "", []) if is_cut else self._finish(header)
        return self._recover(self._tracker.header_text, is_cut)

    def _recover(self, unended: str, is_cut: bool) -> tuple[str, str, list[Call]]:
        header, text = self._format.split_unended(unended, is_cut)
        if not text or (is_cut and header.recipient is not None):
            return "", "", []
        self._arguments = text
        return self._finish(header)

    def _finish(self, header: Header) -> tuple[str, str, list[Call]]:
        arguments, self._arguments = self._arguments, ""
        if header.recipient is not None and self._read_call and (calls := self._read_call(header.recipient, arguments)):
            return "", "", calls
        return self._show(header, arguments) if arguments else ("", "", [])

    def _show(self, header: Header, text: str) -> tuple[str, str, list[Call]]:
        if self._shown.get(header.is_reasoning, header) is not header:
            text = f"\n\n{text}"
        self._shown[header.is_reasoning] = header
        return (text, "", []) if header.is_reasoning else ("", text, [])
