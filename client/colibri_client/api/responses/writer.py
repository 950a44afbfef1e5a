"""A response, as events or whole."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from colibri_client.api.generation_request import Json, ResponseWriter, require_whole_calls
from colibri_client.api.responses.output_items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from colibri_client.api.responses.tools import DeclaredTool
from colibri_client.chat.messages import CallDelta
from colibri_client.generation.report import FullPiece, Report, TextDelta

# Codex gives up on a stream after five minutes without an event, and a comment is none.
PROGRESS_SECONDS = 15


class ResponsesWriter(ResponseWriter):
    def __init__(
        self, echoed: Json, report: Report, tools: Mapping[str, DeclaredTool], encodes_reasoning: bool
    ) -> None:
        """`echoed` has the fields that a response repeats from its request."""
        self.on_end: Callable[[Json], None] | None = None  # gets the response before the client does
        identifier = f"resp_{secrets.token_hex(16)}"
        self._head = {"id": identifier, "object": "response", "created_at": int(time.time()), **echoed}
        self._report = report
        self._tools = tools
        self._encodes_reasoning = encodes_reasoning
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._reasoning_tokens = 0
        self._sequence_numbers = itertools.count()
        self._response: Json | None = None  # once it has ended
        self._has_begun = False
        self._last_event_at = time.monotonic()

    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        require_whole_calls(piece)
        return self._numbered(self._events(piece))

    def whole(self, answers: list[list[FullPiece]]) -> Json:
        [pieces] = answers
        for piece in pieces:
            for _ in self._events(piece):
                pass
        assert self._response
        return self._response

    def keep_alive(self, silent_seconds: float) -> Iterator[Json]:
        if not self._has_begun:
            yield from self._numbered([])
        elif not self._response and time.monotonic() - self._last_event_at >= PROGRESS_SECONDS:
            yield from self._numbered([self._in_progress("response.in_progress")])

    def failure(self, event: Json) -> Iterator[Json]:
        return self._numbered([event | {"response": self._with_status("failed", []) | event["response"]}])

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        self._last_event_at = time.monotonic()
        opening = [] if self._has_begun else list(map(self._in_progress, ("response.created", "response.in_progress")))
        self._has_begun = True
        for event in itertools.chain(opening, events):
            yield event | {"sequence_number": next(self._sequence_numbers)}

    def _with_status(self, status: str, items: list[OutputItem]) -> Json:
        absent = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | absent | {"status": status, "output": [item.json() for item in items]}

    def _in_progress(self, kind: str) -> Json:
        return {"type": kind, "response": self._with_status("in_progress", self._items)}

    def _events(self, piece: FullPiece) -> Iterator[Json]:
        if piece.reasoning:
            self._reasoning_tokens += len(piece.token_ids)
        for delta in piece.deltas():
            yield from self._add_call(delta) if isinstance(delta, CallDelta) else self._add_text(delta)
        if piece.finish_reason:
            status = "incomplete" if piece.finish_reason == "length" else "completed"
            if not self._items:  # clients expect a message, even an empty one
                yield from self._begin(MessageItem(0))
            yield from self._end_item(status)
            yield {"type": f"response.{status}", "response": self._end(status)}

    def _begin(self, item: OutputItem) -> Iterator[Json]:
        yield from self._end_item("completed")
        self._open = item
        self._items.append(item)
        yield from item.begin()

    def _end_item(self, status: str) -> Iterator[Json]:
        item, self._open = self._open, None
        if item:
            yield from item.end(status)

    def _add_text(self, delta: TextDelta) -> Iterator[Json]:
        if delta.kind == "text" and not isinstance(self._open, MessageItem):
            yield from self._begin(MessageItem(len(self._items)))
        elif delta.kind == "reasoning" and not isinstance(self._open, ReasoningItem):
            yield from self._begin(ReasoningItem(len(self._items), self._encodes_reasoning))
        yield from self._items[-1].add(delta.text)

    def _add_call(self, delta: CallDelta) -> Iterator[Json]:
        if delta.is_first:
            tool = self._tools.get(delta.name, DeclaredTool(delta.name))
            kind = CustomCallItem if tool.is_custom else FunctionCallItem
            yield from self._begin(kind(len(self._items), delta.id, tool))
        yield from self._items[-1].add(delta.arguments)
        if delta.ending == "complete":
            yield from self._end_item("completed")
        elif delta.ending:  # An agent runs any call that is done, so this one never is.
            self._open = None

    def _end(self, status: str) -> Json:
        report = self._report
        response = self._with_status(status, [item for item in self._items if item.status != "in_progress"])
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": report.prompt_tokens,
            "input_tokens_details": {"cached_tokens": report.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": report.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": report.prompt_tokens + report.sampled_tokens,
        }
        self._response = response
        if self.on_end:
            self.on_end(response)
        return response
