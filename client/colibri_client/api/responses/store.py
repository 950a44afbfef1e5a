"""The latest responses, for requests that go on from one. They are kept in memory only, apart for each API key."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from colibri_client.api.bodies import MAX_BODY_BYTES
from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Json
from colibri_client.api.responses.input_items import type_of, without_files
from colibrid.common.sizes import MIB, format_size

MAX_STORED_BYTES = 256 * MIB

_Key = tuple[str, str]  # the caller, and an id


class _Stored(NamedTuple):
    """As JSON, whose size is known. The input is the whole conversation, so no response needs an earlier one."""

    response: bytes
    input: bytes
    output: dict[str, bytes]  # each item, by its id

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.input) + sum(map(len, self.output.values()))


def _not_stored(identifier: str, status: int, code: str | None = None) -> ApiError:
    why = "Responses are kept until the server stops or needs the room, unless `store` is false"
    return ApiError(status, f"{identifier!r:.100} is not stored. {why}. Send the whole conversation", code)


class ResponseStore:
    """Any thread may use it. When it is full, those that were used longest ago go."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._free_bytes = max_bytes
        self._responses = OrderedDict[_Key, _Stored]()
        self._response_ids: dict[_Key, str] = {}  # by the id of an item of their output
        self._lock = threading.RLock()

    def add(self, caller: str, items: list[Json], response: Json) -> None:
        output = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        stored = _Stored(msgspec.json.encode(response), msgspec.json.encode(items), output)
        with self._lock:
            self._responses[caller, response["id"]] = stored
            self._response_ids |= {(caller, item_id): response["id"] for item_id in output}
            self._free_bytes -= stored.size_bytes
            while self._free_bytes < 0:
                self.delete(*next(iter(self._responses)))

    def delete(self, caller: str, response_id: str) -> None:
        with self._lock:
            stored = self._find(caller, response_id)
            del self._responses[caller, response_id]
            for item_id in stored.output:
                del self._response_ids[caller, item_id]
            self._free_bytes += stored.size_bytes

    def response(self, caller: str, response_id: str) -> bytes:
        return self._find(caller, response_id).response

    def conversation(self, caller: str, previous_id: str | None, items: list[Json]) -> list[Json]:
        """All that led to the previous response, its output, and these items with their references filled in."""
        earlier = [b"[]"]
        if previous_id:
            stored = self._find(caller, previous_id, status=400, code="previous_response_not_found")
            earlier = [stored.input, *stored.output.values()]
        later = []
        free_bytes = MAX_BODY_BYTES - sum(map(len, earlier))
        for item in items:
            if type_of(item) == "item_reference":
                later.append(self._item(caller, str(item.get("id"))))
            else:
                later.append(msgspec.json.encode(without_files(item)))
            free_bytes -= len(later[-1])
            if free_bytes < 0:
                raise ApiError(413, f"the whole conversation is over the limit of {format_size(MAX_BODY_BYTES)}")
        first, *rest = map(msgspec.json.decode, earlier + later)
        return [*first, *rest]

    def _item(self, caller: str, item_id: str) -> bytes:
        with self._lock:
            if (caller, item_id) not in self._response_ids:
                raise _not_stored(item_id, 400)
            return self._find(caller, self._response_ids[caller, item_id]).output[item_id]

    def _find(self, caller: str, response_id: str, status: int = 404, code: str | None = None) -> _Stored:
        with self._lock:
            if (caller, response_id) not in self._responses:
                raise _not_stored(response_id, status, code)
            self._responses.move_to_end((caller, response_id))
            return self._responses[caller, response_id]
