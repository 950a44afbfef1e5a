"""Stop strings, in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back whatever might be the start of a stop string, so that no part of one is ever shown."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        # The one that ends first, since that is the same however the text is cut.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
