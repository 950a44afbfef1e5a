"""A line of the output. Its `id` says what it answers, so the output alone tells a later run what is left to do."""

import json
import re
from typing import Any

import msgspec
import xxhash

from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Defaults, Json
from colibri_client.batch.input_file import Line
from colibrid.common.documents import require_format
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import ModelDefaults

FORMAT = 1
START = b'{"id":"batch_req_'  # of every line that we write
_ID = re.compile(r"batch_req_v(\d{1,9})_(\w*)_(\w*)")
# These may differ between runs. Two change only the speed, and a larger context is how a long line is mended.
_FREE_SETTINGS = ("draft", "prompt_cache", "context")


def settings_digest(model: str, stored: ModelDefaults, flags: Defaults) -> str:
    """Of what decides an answer, apart from its request. What is not set adds nothing, so new flags change none."""
    given = {"model": model, "system": flags.system, "think": flags.think, **flags.options}
    chosen = stored.values() | {name: value for name, value in given.items() if value is not None}
    settings = {name: value for name, value in chosen.items() if name not in _FREE_SETTINGS}
    return xxhash.xxh32_hexdigest(json.dumps(settings, sort_keys=True).encode())


def _encode(settings: str, line: Line, status: int, body: Json, error: Json | None) -> bytes:
    result_id = f"batch_req_v{FORMAT}_{settings}_{line.digest or line.number}"
    response = {"status_code": status, "request_id": result_id, "body": body}
    result = {"id": result_id, "custom_id": line.custom_id, "response": response, "error": error}
    return msgspec.json.encode(result) + b"\n"


def encode_answer(settings: str, line: Line, body: Json) -> bytes:
    return _encode(settings, line, 200, body, None)


def encode_failure(settings: str, line: Line, error: ApiError) -> bytes:
    """Some readers look at the status and others at `error`, so both tell of it."""
    body = error.body("")
    code = body["error"]["code"] or body["error"]["type"]
    details = {"code": code, "message": f"line {line.number}: {error}", "line": line.number}
    return _encode(settings, line, error.status, body, details)


class StoredResult(msgspec.Struct):
    """What a later run needs of a result."""

    id: str
    custom_id: str | None
    error: dict[str, Any] | None

    def digests(self, origin: str) -> tuple[str, str]:
        """That of the settings, and that of the request."""
        match = _ID.fullmatch(self.id)
        if not match:
            raise ColibriError(f"{origin} is not a result of this command. Choose another --output")
        require_format(int(match[1]), FORMAT, origin)
        return match[2], match[3]
