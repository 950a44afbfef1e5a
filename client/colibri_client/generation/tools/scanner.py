"""Finding tool calls in an answer as it arrives. A call is given out whole, or not at all."""

import re

import msgspec

from colibri_client.generation.messages import Call, Toolset
from colibri_client.generation.stops import held_from
from colibri_client.generation.tools.arguments import typed
from colibri_client.generation.tools.syntax import MARK, Syntax, Taken


class CallScanner:
    def __init__(self, syntax: Syntax, toolset: Toolset) -> None:
        self._syntax, self._is_parallel = syntax, toolset.is_parallel
        self._schemas = {tool.name: tool.parameters for tool in toolset.tools}
        self._markers = {token: marker for marker, token in syntax.tokens.items()}
        self._openings = [syntax.marked(syntax.opening), *syntax.spelled_openings]
        self._any_opening = re.compile("|".join(map(re.escape, self._openings)))
        self._held = ""
        self._opened: str | None = None  # within calls: the text to show after all, should none come of it
        self._has_called = self._is_after_call = False

    @property
    def is_done(self) -> bool:
        return self._has_called and not self._is_parallel

    def feed(self, token: int, text: str) -> tuple[str, list[Call]]:
        text = text.replace(MARK, "")
        if marker := self._markers.get(token):
            is_wanted = self._opened is not None or marker == self._syntax.opening
            text = text.removesuffix(marker) + (MARK + marker) * is_wanted
        shown, calls = self._give_up() if marker == self._syntax.opening else "", []
        self._held += text
        while not self.is_done:
            if self._opened is None:
                shown += self._text()
            if self._opened is None or not (taken := self._take()):
                break
            self._held, self._opened = taken.rest, None if taken.is_last else ""
            if taken.call:
                calls.append(taken.call)
                self._has_called = self._is_after_call = True
        return shown, calls

    def _give_up(self) -> str:
        """On a call that has been closed and can't be read, now that the next begins."""
        closing = self._syntax.closing
        if self._opened is None or not closing or not self._held.rstrip().endswith(self._syntax.marked(closing)):
            return ""
        text, self._opened = self.flush(is_cut=False), None
        return text

    def _text(self) -> str:
        """White space beside a call belongs to the syntax."""
        held = self._held.lstrip() if self._is_after_call else self._held
        if opening := self._any_opening.search(held):
            shown = held[: opening.start()].rstrip()
            self._opened, self._held = held[len(shown) : opening.end()], held[opening.end() :]
        else:
            shown = held[: held_from(held, self._openings)].rstrip()
            self._held = held[len(shown) :]
        self._is_after_call &= not shown
        return shown

    def _take(self) -> Taken | None:
        try:
            if (taken := self._syntax.take(self._held)) and (call := taken.call):
                call.arguments = typed(call.arguments, self._schemas.get(call.name, {}))
                msgspec.json.encode(call)  # an escape may spell half a character
        except (ValueError, RecursionError):
            return None  # its closing marker may have been within a string
        return taken

    def flush(self, is_cut: bool) -> str:
        """A call that the model got wrong is shown as text. One that was cut short is left out."""
        held, self._held = self._held, ""
        if self.is_done or (is_cut and self._opened is not None):
            return ""
        text = ((self._opened or "") + held).replace(MARK, "")
        return text.strip() if self._is_after_call else text
