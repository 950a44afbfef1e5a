"""A request's JSON, within limits."""

import asyncio
import codecs
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from colibri_client.api.errors import ApiError
from colibrid.common.documents import parse_json, require_shallow
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB, format_size

T = TypeVar("T")

MAX_BODY_BYTES = 64 * MIB  # An agent sends all its screenshots with every turn.
MAX_BODY_SECONDS = 60
MAX_SILENT_SECONDS = 10
MAX_BRACKETS = 1_000_000  # decoding makes an object for each, and holds the GIL meanwhile
MAX_ARRIVING_BYTES = 512 * MIB
SMALL_BODY_BYTES = MIB // 4


class Uploads:
    """Bodies that are still arriving. They have no place in the queue yet, so their memory has a limit of its own."""

    def __init__(self) -> None:
        self._bytes = 0

    async def read(self, request: Request) -> bytes:
        body = bytearray()
        announced = int(request.headers.get("content-length", 0))
        loop = asyncio.get_running_loop()
        end = loop.time() + MAX_BODY_SECONDS
        try:
            async with asyncio.timeout(MAX_SILENT_SECONDS) as deadline:
                async for part in request.stream():
                    body += part
                    self._bytes += len(part)
                    self._check(max(announced, len(body)))
                    deadline.reschedule(min(end, loop.time() + MAX_SILENT_SECONDS))
        except TimeoutError as error:
            limits = f"within {MAX_BODY_SECONDS} s, with no pause of {MAX_SILENT_SECONDS} s"
            raise ApiError(408, f"the request did not arrive {limits}") from error
        finally:
            self._bytes -= len(body)
        return bytes(body)

    def _check(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise ApiError(413, f"the request is over the limit of {format_size(MAX_BODY_BYTES)}")
        if self._bytes > MAX_ARRIVING_BYTES and body_bytes > SMALL_BODY_BYTES:
            raise ApiError(429, "too many large requests are arriving at once. Try again later")


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    return require_shallow(parse_json(text, dict[str, Any], origin), origin)


def parse_arguments(text: str) -> dict[str, Any]:
    """Of a call in an earlier turn."""
    try:
        return parse_object(text or "{}", "a call")
    except ColibriError:  # another model's slip, which the client will send with every later turn
        return {"unparsed": text}


def parse_fields(body: bytes) -> dict[str, Any]:
    """Null at the top level is the same as leaving a field out."""
    if b"\0" in body:
        raise ColibriError("the request is not UTF-8 text: it has NUL bytes, so it may be UTF-16")
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(413, f"the request is over the limit of {MAX_BRACKETS} opening brackets")
    fields = parse_object(body.removeprefix(codecs.BOM_UTF8), "the request")
    return {key: value for key, value in fields.items() if value is not None}


def convert(value: object, kind: type[T], origin: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ColibriError(f"{origin}: {error!s:.500}") from error
