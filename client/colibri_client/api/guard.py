"""Who may ask. A web page must not reach the server through a visitor's browser, by its origin or by its DNS."""

import hmac
import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from colibri_client.api.refusals import RefusalError

# The dashboard's files are the same for everyone, and its page has to load before it can ask for the key.
_OPEN_PATHS = re.compile(r"/|/health|/dashboard/files/[\w.-]+")


class Access(NamedTuple):
    key: bytes
    hosts: frozenset[str]  # in lower case; "*" is any
    origins: frozenset[str]


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        return True
    return False


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(each.encode("latin-1"), self._access.key) for each in given)

    def _refusal(self, headers: Headers, path: str) -> RefusalError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        name = re.sub(r":\d*$", "", host)
        if not _is_address(name) and not {name, "*"} & {"localhost", *self._access.hosts}:
            return RefusalError(403, f"this server doesn't answer to {name!r:.100}. Start it with --allow-host NAME")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & self._access.origins:
            return RefusalError(
                403, f"pages from {origin!r:.100} are refused. Start the server with --allow-origin URL"
            )
        if self._access.key and not _OPEN_PATHS.fullmatch(path) and not self._has_key(headers):
            return RefusalError(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)
