"""A request's JSON, within limits."""

import asyncio
import codecs
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from colibri_client.api.refusals import RefusalError
from colibrid.documents import parse_json, require_shallow
from colibrid.errors import ColibriError
from colibrid.sizes import MIB, format_size

T = TypeVar("T")

MAX_BODY_BYTES, MAX_BODY_SECONDS = 16 * MIB, 60
MAX_BRACKETS = 1_000_000  # decoding makes an object for each, and holds the GIL meanwhile


async def read_body(request: Request) -> bytes:
    body, announced = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if max(announced, len(body)) > MAX_BODY_BYTES:
                    raise RefusalError(413, f"the request is over the limit of {format_size(MAX_BODY_BYTES)}")
    except TimeoutError as error:
        raise RefusalError(408, f"the request did not arrive within {MAX_BODY_SECONDS} s") from error
    return bytes(body)


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    return require_shallow(parse_json(text, dict[str, Any], origin), origin)


def parse_body(body: bytes, kind: type[T]) -> T:
    """Fields that we don't know are passed over, and null at the top level is the same as leaving one out."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise RefusalError(413, f"the request is over the limit of {MAX_BRACKETS} opening brackets")
    fields = parse_object(body.removeprefix(codecs.BOM_UTF8), "the request")
    return convert({key: value for key, value in fields.items() if value is not None}, kind, "the request")


def convert(value: object, kind: type[T], origin: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ColibriError(f"{origin}: {error!s:.500}") from error
