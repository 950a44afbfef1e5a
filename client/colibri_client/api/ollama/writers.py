"""Answers in ollama's protocol. A whole one looks like the last object of a stream. Calls come whole."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime

from colibri_client.api.generation_request import Choice, Json, ResponseWriter
from colibri_client.generation.report import FullPiece, joined

_NOTHING = FullPiece("", ())


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by a duration."""
    return max(1, round(seconds * 1e9))


class _Writer(ResponseWriter):
    def __init__(self, model: str, choices: list[Choice]) -> None:
        """A request that only loads the model has no choice."""
        self._model = model
        self._choices = choices
        self._started = time.monotonic()
        self._has_ended = False

    @abstractmethod
    def _content(self, piece: FullPiece) -> Json: ...

    def _statistics(self) -> Json:
        report = self._choices[0].report
        return {
            "total_duration": _nanoseconds(time.monotonic() - self._started),
            "load_duration": 0,
            "prompt_eval_count": report.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(report.prefill_seconds),
            "eval_count": report.sampled_tokens,
            "eval_duration": _nanoseconds(report.decode_seconds),
        }

    def _object(self, piece: FullPiece) -> Json:
        written = {"model": self._model, "created_at": datetime.now(UTC).isoformat(), **self._content(piece)}
        if not piece.finish_reason:
            return written | {"done": False}
        self._has_ended = True
        return written | {"done": True, "done_reason": piece.finish_reason} | self._statistics()

    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        if piece.text or piece.reasoning or piece.calls:
            yield self._object(FullPiece(piece.text, (), None, piece.reasoning, piece.calls))
        if piece.finish_reason:  # Some clients pass over any text in the last object.
            yield self._object(FullPiece("", (), piece.finish_reason))

    def whole(self, answers: list[list[FullPiece]]) -> Json:
        if not answers:
            return self._object(_NOTHING) | {"done": True, "done_reason": "load"}
        return self._object(joined(answers[0]))

    def keep_alive(self, silent_seconds: float) -> Iterator[Json]:
        if not self._has_ended:
            yield self._object(_NOTHING)


class ChatWriter(_Writer):
    _calls = 0

    def _content(self, piece: FullPiece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text}
        if piece.reasoning:
            message["thinking"] = piece.reasoning
        for call in piece.calls:
            function = {"index": self._calls, "name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            self._calls += 1
        return {"message": message}


class GenerateWriter(_Writer):
    def __init__(self, model: str, choices: list[Choice], has_context: bool = False) -> None:
        super().__init__(model, choices)
        self._has_context = has_context

    def _statistics(self) -> Json:
        [(prompt, report)] = self._choices
        return super()._statistics() | ({"context": prompt + report.token_ids} if self._has_context else {})

    def _content(self, piece: FullPiece) -> Json:
        return {"response": piece.text} | ({"thinking": piece.reasoning} if piece.reasoning else {})
