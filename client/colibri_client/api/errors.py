"""Why a request fails, and how each protocol says so."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from colibri_client.api.protocols import ANTHROPIC, OLLAMA, RESPONSES, protocol_of
from colibri_client.grammar.matcher import GrammarError
from colibrid.common.errors import ColibriError, ContextFullError, UnknownModelError

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": str(RETRY_SECONDS)},
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TOO_LONG = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or _CODES.get(status)

    def body(self, path: str) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        protocol = protocol_of(path)
        if protocol is OLLAMA:
            return {"error": str(self)}
        if protocol is not ANTHROPIC:
            return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
        # Agents shorten their history when they read these words.
        message = f"prompt is too long: {self}" if self.code == _TOO_LONG else str(self)
        return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": message}}

    def event(self, path: str) -> dict[str, Any]:
        """For a stream."""
        if protocol_of(path) is RESPONSES:
            error = {"code": self.code or "server_error", "message": str(self)}
            return {"type": "response.failed", "response": {"status": "failed", "output": [], "error": error}}
        return self.body(path)

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, _HEADERS.get(self.status))


def stopping() -> ApiError:
    return ApiError(503, "the server is stopping")


def api_error_for(error: BaseException, status: int = 400) -> ApiError:
    """`status` is used for a ColibriError that has no more specific one."""
    match error:
        case ApiError():
            return error
        case UnknownModelError():
            return ApiError(404, str(error), "model_not_found")
        case ContextFullError():
            return ApiError(400, str(error), _TOO_LONG)
        case GrammarError():
            return ApiError(400, str(error))
        case ColibriError():
            return ApiError(status, str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"internal error: {type(error).__name__}. The server's log has more")
