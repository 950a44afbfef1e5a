"""Which protocol a path belongs to, and how each frames the events of a stream."""

from typing import Any, NamedTuple

import msgspec


class Protocol(NamedTuple):
    stream_type: bytes = b"text/event-stream"
    names_events: bool = False
    ping: bytes = b": ping\n\n"
    end: bytes = b""

    def framed(self, event: dict[str, Any]) -> bytes:
        data = msgspec.json.encode(event)
        if self is OLLAMA:
            return data + b"\n"
        name = f"event: {event['type']}\n" if self.names_events else ""
        return b"%sdata: %s\n\n" % (name.encode(), data)


OPENAI = Protocol(end=b"data: [DONE]\n\n")
RESPONSES = Protocol(names_events=True)
ANTHROPIC = Protocol(names_events=True, ping=b'event: ping\ndata: {"type":"ping"}\n\n')
LLAMA_SERVER = Protocol()
# An empty line would be taken for an event. A space only begins the next one.
OLLAMA = Protocol(b"application/x-ndjson", ping=b" ")

_BY_PREFIX = {"/v1/messages": ANTHROPIC, "/v1/responses": RESPONSES, "/api/": OLLAMA, "/infill": LLAMA_SERVER}


def protocol_of(path: str) -> Protocol:
    return next((protocol for prefix, protocol in _BY_PREFIX.items() if path.startswith(prefix)), OPENAI)
