"""Stop strings, in text that arrives in pieces."""

from collections.abc import Sequence


def partial_match_start(text: str, wanted: Sequence[str]) -> int:
    """Where the end of the text might be the start of one of these."""
    first = max(0, len(text) - max(map(len, wanted), default=0))
    starts = (start for start in range(first, len(text)) if any(each.startswith(text[start:]) for each in wanted))
    return next(starts, len(text))


class StopStringMatcher:
    """Holds back whatever might be the start of a stop string, so that no part of one is ever shown."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        # The one that ends first, since that is the same however the text is cut.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.found = text[start:end]
            self._held = ""
            return text[:start]
        safe = partial_match_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
