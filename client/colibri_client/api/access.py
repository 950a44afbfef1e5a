"""API keys, and the checks of Host and Origin that keep web pages from reaching the server through a browser."""

import hashlib
import hmac
import ipaddress
import logging
import re
from contextlib import suppress
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from colibri_client.api.errors import ApiError

log = logging.getLogger(__name__)

# The dashboard's files are the same for everyone, and its page has to load before it can ask for the key.
_OPEN_PATHS = re.compile(r"/|/health|/dashboard/files/[\w.-]+")


class AccessPolicy(NamedTuple):
    keys: tuple[bytes, ...]  # with none, anyone may ask
    hosts: frozenset[str]  # in lower case; "*" is any
    origins: frozenset[str]


def caller_of(scope: Scope) -> str:
    """A digest of the request's API key. It is empty on a server that has no keys."""
    return str(scope["colibri.caller"])


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        return True
    return False


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._access = access

    def _caller(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        keys = [key for each in given for key in self._access.keys if hmac.compare_digest(each.encode("latin-1"), key)]
        return hashlib.sha256(keys[0]).hexdigest() if keys else ""

    def _rejection(self, headers: Headers, path: str) -> ApiError | None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        name = re.sub(r":\d*$", "", host)
        if not _is_address(name) and not {name, "*"} & {"localhost", *self._access.hosts}:
            return ApiError(403, f"this server doesn't answer to {name!r:.100}. Start it with --allow-host NAME")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & self._access.origins:
            return ApiError(403, f"pages from {origin!r:.100} are refused. Start the server with --allow-origin URL")
        if self._access.keys and not _OPEN_PATHS.fullmatch(path) and not self._caller(headers):
            return ApiError(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = scope["path"]
        if api_error := self._rejection(headers, path):
            log.info("%.100r: %d, %s", path, api_error.status, api_error)
            await api_error.response(path)(scope, receive, send)
        else:
            await self._app({**scope, "colibri.caller": self._caller(headers)}, receive, send)
