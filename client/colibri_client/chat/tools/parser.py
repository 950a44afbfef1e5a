"""Finding tool calls in an answer as it arrives. Until a call is whole, there is a preview of it.

Reading is tried only where a call may end, on the text up to there, so how the text is cut into tokens changes nothing.
"""

import re
from typing import Any

import msgspec

from colibri_client.chat.messages import Call, PartialCall, Toolset
from colibri_client.chat.reasoning import REASONING_MARKERS
from colibri_client.chat.stops import partial_match_start
from colibri_client.chat.tools.arguments import stays_text, typed
from colibri_client.chat.tools.deltas import arguments_json
from colibri_client.chat.tools.literals import CURSOR
from colibri_client.chat.tools.syntax import MARK, BareText, ParsedCalls, ToolSyntax, without_marks
from colibrid.common.documents import require_shallow
from colibrid.common.errors import ColibriError

# A preview reads the whole call again. So a long call gets one only when it has grown by this share of its length.
_PREVIEW_GROWTH = 1 / 256
_UNFINISHED_ESCAPE = re.compile(r"\\(?:[xuU][0-9a-fA-F]{0,7})?\Z")
_PLAIN_NAME = re.compile(r"[\w.:/-]+")
_REASONING_MARKER = re.compile("|".join(re.escape(each) for row in REASONING_MARKERS for each in row[:2]))


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_marks(key): _unmarked(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_unmarked, value))
    return without_marks(value) if isinstance(value, str) else value


class ToolCallParser:
    def __init__(self, syntax: ToolSyntax, toolset: Toolset, reads_spelled: bool = True) -> None:
        self._syntax = syntax
        self._toolset = toolset
        self._schemas = {tool.name: tool.parameters for tool in toolset.tools}
        self.markers = {token: marker for marker, token in syntax.tokens.items()}
        self._opening = syntax.marked(syntax.opening)
        self._closing = syntax.marked(syntax.closing)
        self._headers = syntax.headers(list(self._schemas)) if reads_spelled else []
        self.openings = [self._opening, *(syntax.spelled_openings if reads_spelled else ()), *self._headers]
        self._any_opening = _any_of(self.openings)
        self._any_ending = _any_of([each for each in (self._opening, self._closing, *syntax.other_endings) if each])
        self._held = ""
        self._opened: str | None = None  # within calls: the text to show after all, should none come of it
        self._tried = 0  # the endings in `_held` up to here have ended nothing
        self._has_called = self._is_after_call = False
        self._previewed = 0  # the length of the latest text that had a preview

    def another(self, reads_spelled: bool) -> "ToolCallParser":
        """For another text of the same answer."""
        return ToolCallParser(self._syntax, self._toolset, reads_spelled)

    @property
    def is_done(self) -> bool:
        return self._has_called and not self._toolset.is_parallel

    def feed(self, token: int, text: str) -> tuple[str, list[Call]]:
        text = without_marks(text)
        if marker := self.markers.get(token):
            text = text.removesuffix(marker) + MARK + marker
        self._held += text
        return self._scan(is_final=False)

    def flush(self, is_cut: bool) -> tuple[str, list[Call]]:
        """At the end of the turn. A call that has no plain reading is shown as text, and a cut one is left out."""
        text, calls = ("", []) if is_cut else self._scan(is_final=True)
        held = self._held
        self._held = ""
        if self.is_done or self._opened is not None:
            return text, calls
        return text + (held.strip() if self._is_after_call else held), calls

    def read_message(self, name: str, text: str) -> list[Call] | None:
        """For a format whose calls are messages of their own, so that none has to be looked for in text."""
        parsed = self._read(f"{name}\n{text}", is_final=True)
        self._has_called |= bool(parsed)
        if not parsed:
            return None
        return parsed.calls if self._toolset.is_parallel else parsed.calls[:1]

    def preview(self) -> PartialCall | None:
        """The call that is being written, if it has got as far as a string."""
        return None if self._opened is None or self.is_done else self._preview(self._held)

    def preview_message(self, name: str, text: str) -> PartialCall | None:
        return self._preview(f"{name}\n{text}")

    def _preview(self, text: str) -> PartialCall | None:
        if abs(len(text) - self._previewed) < len(text) * _PREVIEW_GROWTH or _UNFINISHED_ESCAPE.search(text[-9:]):
            return None
        self._previewed = len(text)
        parsed = self._read(self._syntax.up_to_cursor(text), is_final=False)
        if not parsed or not parsed.calls:
            return None
        call = parsed.calls[0]
        start, cursor, _ = arguments_json(call).partition(CURSOR)
        open_texts = [name for name, value in call.arguments.items() if isinstance(value, str) and CURSOR in value]
        if cursor and all(stays_text(name, call.arguments, self._schemas.get(call.name, {})) for name in open_texts):
            return PartialCall(call.name, start)
        return None

    def _scan(self, is_final: bool) -> tuple[str, list[Call]]:
        shown = ""
        calls = list[Call]()
        while not self.is_done:
            if self._opened is None:
                shown += self._text()
            if self._opened is None:
                break
            parsed, is_hopeless = self._parse(is_final)
            if parsed:
                calls += parsed.calls if self._toolset.is_parallel else parsed.calls[:1]
                self._has_called |= bool(parsed.calls)
                self._is_after_call |= bool(parsed.calls)
                self._held = parsed.rest
                self._opened = None if parsed.is_last else ""
                self._tried = 0
            elif is_hopeless:
                shown += self._give_up()
            else:
                break
        return shown, calls

    def _text(self) -> str:
        """Up to the next opening. White space beside a call belongs to the syntax, and so does a stray marker."""
        opening = self._any_opening.search(self._held)
        end = opening.start() if opening else len(self._held)
        text = self._held[:end]
        rest = self._held[end:]
        for marker in self.markers.values():
            text = text.replace(MARK + marker, "")
        if self._is_after_call:
            text = re.sub(rf"\A(?:\s|{re.escape(self._closing)})*", "", text)
        if not opening:
            is_closing = self._is_after_call and self._closing.startswith(text)
            shown = "" if is_closing else text[: partial_match_start(text, self.openings)].rstrip()
            self._held = text[len(shown) :]
        else:
            shown = text.rstrip()
            length = 0 if opening[0] in self._headers else len(opening[0])
            self._opened = text[len(shown) :] + rest[:length]
            self._held = rest[length:]
            self._tried = 0
        self._is_after_call &= not shown
        return shown

    def _parse(self, is_final: bool) -> tuple[ParsedCalls | None, bool]:
        """The calls that `_held` starts with. Failing that, whether more text could no longer help."""
        held = self._held
        for ending in self._any_ending.finditer(held, self._tried):
            self._tried = ending.end()
            end = ending.end()
            is_closed = False
            if ending[0] == self._opening:  # of the next call, unless it is doubled or within a string
                end = ending.start()
                is_closed = bool(self._closing) and held[:end].rstrip().endswith(self._closing)
            if parsed := self._read(held[:end], is_final=is_closed):
                return parsed._replace(rest=parsed.rest + held[end:]), False
            if is_closed:
                return None, True
        return (self._read(held, is_final=True), True) if is_final else (None, False)

    def _give_up(self) -> str:
        """What is no call is text, up to the next opening."""
        assert self._opened is not None
        end = self._held.find(self._opening) if self._opening in self._held else len(self._held)
        text = self._opened + self._held[:end]
        self._held = self._held[end:]
        self._opened = None
        text = text.strip() if self._is_after_call else text
        self._is_after_call &= not text
        return without_marks(text)

    def _read(self, text: str, is_final: bool) -> ParsedCalls | None:
        try:
            parsed = self._syntax.parse(text, self._schemas, is_final)
            return parsed._replace(calls=list(map(self._finished, parsed.calls)))
        except (ValueError, ColibriError):
            return None

    def _name(self, text: str) -> str:
        cleaned = _REASONING_MARKER.sub("", self._syntax.without_markers(without_marks(text)))
        return text if cleaned == text else cleaned.strip()

    def _finished(self, call: Call) -> Call:
        name = self._name(call.name).strip()
        if name not in self._schemas and not _PLAIN_NAME.fullmatch(name):
            raise ValueError(name)
        arguments = {
            self._name(key): BareText(without_marks(value)) if isinstance(value, BareText) else value
            for key, value in call.arguments.items()
        }
        arguments = require_shallow(typed(arguments, self._schemas.get(name, {})), "a call")
        call = Call(name, _unmarked(arguments))  # an escape may spell a mark
        msgspec.json.encode(call)  # or half a character
        return call
