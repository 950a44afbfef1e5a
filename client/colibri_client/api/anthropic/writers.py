"""Answers in Anthropic's protocol: a list of blocks, each of reasoning, of text, or one call."""

import itertools
import secrets
from collections.abc import Iterator

from colibri_client.api.generation_request import Json, ResponseWriter, require_whole_calls
from colibri_client.chat.messages import CallDelta
from colibri_client.generation.report import FullPiece, Report, TextDelta

# Claude Code gives up on a stream that has had only pings for ten minutes, but an empty delta counts as progress.
# That needs an open block, which may stay empty. So none is opened for a short wait.
EMPTY_BLOCK_SECONDS = 3


def _block(kind: str, text: str) -> Json:
    """Clients insist on a signature for reasoning, and only send it back."""
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _blocks(piece: FullPiece) -> Iterator[Json]:
    yield from (_block(kind, text) for kind, text in (("thinking", piece.reasoning), ("text", piece.text)) if text)
    yield from ({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in piece.calls)


class MessageWriter(ResponseWriter):
    def __init__(self, model: str, report: Report) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._report = report
        self._has_begun = False
        self._has_called = False
        self._index = -1
        self._has_ended = False
        self._open: str | None = None  # the type of the block at that index

    def _usage(self, output_tokens: int) -> Json:
        return {
            "input_tokens": self._report.prompt_tokens - self._report.cached_tokens,
            "cache_read_input_tokens": self._report.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _ending(self, piece: FullPiece) -> Json:
        reason = "tool_use" if self._has_called else "stop_sequence" if piece.stop_string else "end_turn"
        reason = "max_tokens" if piece.finish_reason == "length" else reason
        return {"stop_reason": reason, "stop_sequence": piece.stop_string if reason == "stop_sequence" else None}

    def _close(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _extend(self, text: str) -> Json:
        """The open block."""
        kind, key = ("input_json", "partial_json") if self._open == "tool_use" else (self._open, self._open)
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": f"{kind}_delta", key: text}}

    def _add_text(self, delta: TextDelta) -> Iterator[Json]:
        kind = "thinking" if delta.kind == "reasoning" else "text"
        if kind != self._open:
            yield from self._start(_block(kind, ""))
        yield self._extend(delta.text)

    def _add_call(self, delta: CallDelta) -> Iterator[Json]:
        if delta.is_first:
            yield from self._start({"type": "tool_use", "id": delta.id, "name": delta.name, "input": {}})
        yield self._extend(delta.arguments)
        self._has_called |= delta.ending == "complete"
        if delta.ending:
            yield from self._close()

    def _begin(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self._head | unfinished | {"usage": self._usage(0)}}

    def keep_alive(self, silent_seconds: float) -> Iterator[Json]:
        if not self._has_ended and (self._open or silent_seconds >= EMPTY_BLOCK_SECONDS):
            yield from self._begin()
            if not self._open:
                yield from self._start(_block("text", ""))
            yield self._extend("")

    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        require_whole_calls(piece)
        yield from self._begin()
        for delta in piece.deltas():
            yield from self._add_call(delta) if isinstance(delta, CallDelta) else self._add_text(delta)
        if piece.finish_reason:
            self._has_ended = True
            yield from self._close()
            usage = self._usage(self._report.sampled_tokens)
            yield {"type": "message_delta", "delta": self._ending(piece), "usage": usage}
            yield {"type": "message_stop"}

    def whole(self, answers: list[list[FullPiece]]) -> Json:
        [pieces] = answers
        content: list[Json] = []
        for kind, group in itertools.groupby((x for piece in pieces for x in _blocks(piece)), lambda x: x["type"]):
            run = list(group)
            content += run if kind == "tool_use" else [_block(kind, "".join(block[kind] for block in run))]
        self._has_called = any(piece.calls for piece in pieces)
        usage = self._usage(self._report.sampled_tokens)
        return self._head | {"content": content, **self._ending(pieces[-1]), "usage": usage}
