"""Answers in OpenAI's protocol."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from colibri_client.api.generation_request import Json, ResponseWriter
from colibri_client.chat.messages import Call
from colibri_client.chat.tools.syntax import without_marks
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import FullPiece, Logprobs, Report


class _Writer(ResponseWriter):
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    def __init__(self, runner: Runner, report: Report, has_logprobs: bool, has_usage: bool) -> None:
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": runner.name}
        self._report = report
        self._has_usage = has_usage
        self._calls = 0
        self._spelling = runner.tokenizer.guidance if has_logprobs else None

    @abstractmethod
    def _content(self, piece: FullPiece, is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, each: tuple[Logprobs, ...]) -> Json: ...

    def _bytes(self, token: int) -> bytes:
        assert self._spelling
        data = self._spelling.decode_bytes([token])
        return without_marks(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _choice(self, piece: FullPiece, is_whole: bool) -> Json:
        content = self._content(piece, is_whole)
        self._calls += len(piece.calls)
        return {
            "index": 0,
            **content,
            "logprobs": self._logprobs(piece.logprobs) if self._spelling else None,
            "finish_reason": "tool_calls" if self._calls and piece.finish_reason == "stop" else piece.finish_reason,
        }

    def _usage(self) -> Json:
        report = self._report
        return {
            "prompt_tokens": report.prompt_tokens,
            "completion_tokens": report.sampled_tokens,
            "total_tokens": report.prompt_tokens + report.sampled_tokens,
            "prompt_tokens_details": {"cached_tokens": report.cached_tokens},
        }

    def events(self, piece: FullPiece) -> Iterator[Json]:
        head = self._head | {"object": self.kinds[1]}
        yield head | {"choices": [self._choice(piece, is_whole=False)]}
        if piece.finish_reason and self._has_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def whole(self, pieces: list[FullPiece]) -> Json:
        joined = FullPiece(
            text=self._report.text,
            token_ids=(),
            finish_reason=self._report.finish_reason,
            reasoning=self._report.reasoning,
            calls=tuple(call for piece in pieces for call in piece.calls),
            logprobs=tuple(each for piece in pieces for each in piece.logprobs),
        )
        return self._head | {"object": self.kinds[0], "choices": [self._choice(joined, True)], "usage": self._usage()}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


class ChatWriter(_Writer):
    prefix = "chatcmpl-"
    kinds = ("chat.completion", "chat.completion.chunk")
    _has_begun = False

    def _content(self, piece: FullPiece, is_whole: bool) -> Json:
        message: Json = {} if self._has_begun else {"role": "assistant", "content": None if piece.calls else ""}
        self._has_begun = True
        calls = [
            _call(call) | ({} if is_whole else {"index": index}) for index, call in enumerate(piece.calls, self._calls)
        ]
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        return {"message" if is_whole else "delta": message | {key: part for key, part in parts.items() if part}}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _logprobs(self, each: tuple[Logprobs, ...]) -> Json:
        entries = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*other) for other in best]}
            for token, chosen, best in each
        ]
        return {"content": entries}


class CompletionWriter(_Writer):
    prefix = "cmpl-"
    kinds = ("text_completion", "text_completion")
    _characters = 0

    def _content(self, piece: FullPiece, is_whole: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, each: tuple[Logprobs, ...]) -> Json:
        offsets = []
        for token, _, _ in each:
            offsets.append(self._characters)
            self._characters += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))  # those that start one
        return {
            "tokens": [self._text(token) for token, _, _ in each],
            "token_logprobs": [chosen for _, chosen, _ in each],
            "top_logprobs": [{self._text(other): logprob for other, logprob in best} for _, _, best in each],
            "text_offset": offsets,
        }
