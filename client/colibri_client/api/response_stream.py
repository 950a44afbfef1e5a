"""Writing a response, streamed or whole. It sends pings by the clock, since a slow model may be silent for hours."""

import asyncio
import time
from collections.abc import Iterable

import msgspec
from starlette.types import Receive, Scope, Send

from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Json, ResponseWriter
from colibri_client.api.protocols import protocol_of

PING_SECONDS = 1
# The first byte settles the status, so it waits for the request to be checked. But a model may take long to load.
CHECK_SECONDS = 15
STALL_SECONDS = 120  # for a client that has stopped reading


class ResponseStream:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.status = 499  # until it ends: the client has left
        self._scope = scope
        self._receive = receive
        self._send = send
        self._path = scope["path"]
        self._protocol = protocol_of(self._path)
        self._is_streamed = self._has_begun = False
        self._ping_at = float("inf")
        self._writing = asyncio.Lock()
        self._writer: ResponseWriter | None = None
        self._silent_since = time.monotonic()

    def expect(self, is_streamed: bool, seconds: float) -> None:
        """Pings begin if nothing has been written by then."""
        self._is_streamed, self._ping_at = is_streamed, min(self._ping_at, time.monotonic() + seconds)

    def expect_answer(self, writer: ResponseWriter) -> None:
        """The request has been checked."""
        self._writer = writer
        self._silent_since = time.monotonic()
        self.expect(self._is_streamed, PING_SECONDS)

    def _framed(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self._protocol.framed, events))

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        self._ping_at = time.monotonic() + PING_SECONDS
        async with asyncio.timeout(STALL_SECONDS), self._writing:
            if not self._has_begun:
                self._has_begun = True
                kind = self._protocol.stream_type if self._is_streamed else b"application/json"
                headers = [(b"content-type", kind), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS / 4)
            if time.monotonic() >= self._ping_at:
                await self._write(self._ping())

    def _ping(self) -> bytes:
        if not self._is_streamed:
            return b" "  # JSON may begin with white space
        events = self._writer.keep_alive(time.monotonic() - self._silent_since) if self._writer else []
        return self._protocol.ping + self._framed(events)

    async def until_client_leaves(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def stream(self, events: Iterable[Json]) -> None:
        if data := self._framed(events):
            self._silent_since = time.monotonic()
            await self._write(data)

    async def end_stream(self) -> None:
        self.status = 200
        await self._write(self._protocol.end, is_last=True)

    async def end_with(self, whole: Json) -> None:
        self.status = 200
        await self._write(msgspec.json.encode(whole), is_last=True)

    async def send_error(self, api_error: ApiError) -> None:
        self.status = api_error.status
        self._ping_at = float("inf")
        if not self._has_begun:
            await api_error.response(self._path)(self._scope, self._receive, self._send)
        elif self._is_streamed:
            event = api_error.event(self._path)
            await self._write(self._framed(self._writer.failure(event) if self._writer else [event]), is_last=True)
        else:  # 200 has been sent. Left unfinished, the response can't be taken for an answer
            await self._write(msgspec.json.encode(api_error.body(self._path)))
