"""The latest responses, for requests that go on from one. They are kept in memory only, apart for each API key."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Json
from colibri_client.api.responses.input_items import type_of
from colibrid.common.sizes import MIB

MAX_STORED_BYTES = 256 * MIB

_Key = tuple[str, str]  # the caller, and an id


class _Stored(NamedTuple):
    """As JSON, whose size is known. The input is the whole conversation, so no response needs an earlier one."""

    response: bytes
    input: bytes
    item_ids: list[str]

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.input)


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
        item_ids = [item["id"] for item in response["output"]]
        stored = _Stored(msgspec.json.encode(response), msgspec.json.encode(items), item_ids)
        with self._lock:
            self._responses[caller, response["id"]] = stored
            self._response_ids |= {(caller, item_id): response["id"] for item_id in item_ids}
            self._free_bytes -= stored.size_bytes
            while self._free_bytes < 0:
                self.delete(*next(iter(self._responses)))

    def delete(self, caller: str, response_id: str) -> None:
        with self._lock:
            stored = self._find(caller, response_id)
            del self._responses[caller, response_id]
            for item_id in stored.item_ids:
                del self._response_ids[caller, item_id]
            self._free_bytes += stored.size_bytes

    def response(self, caller: str, response_id: str) -> bytes:
        return self._find(caller, response_id).response

    def conversation(self, caller: str, previous_id: str | None, items: list[Json]) -> list[Json]:
        """All that led to the previous response, its output, and these items with their references filled in."""
        earlier: list[Json] = []
        if previous_id:
            stored = self._find(caller, previous_id, status=400, code="previous_response_not_found")
            earlier = msgspec.json.decode(stored.input) + msgspec.json.decode(stored.response)["output"]
        wanted = [str(item.get("id")) for item in items if type_of(item) == "item_reference"]
        if len(set(wanted)) < len(wanted):  # A small request could otherwise grow without limit.
            raise ApiError(400, "the input refers to the same item twice")
        return earlier + [self._filled_in(caller, item) for item in items]

    def _filled_in(self, caller: str, item: Json) -> Json:
        if type_of(item) != "item_reference":
            return item
        item_id = str(item.get("id"))
        with self._lock:
            if (caller, item_id) not in self._response_ids:
                raise _not_stored(item_id, 400)
            stored = self._find(caller, self._response_ids[caller, item_id])
        output: list[Json] = msgspec.json.decode(stored.response)["output"]
        return output[stored.item_ids.index(item_id)]

    def _find(self, caller: str, response_id: str, status: int = 404, code: str | None = None) -> _Stored:
        with self._lock:
            if (caller, response_id) not in self._responses:
                raise _not_stored(response_id, status, code)
            self._responses.move_to_end((caller, response_id))
            return self._responses[caller, response_id]
