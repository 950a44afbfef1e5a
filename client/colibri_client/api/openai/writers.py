"""Answers in OpenAI's protocol."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from colibri_client.api.generation_request import Choice, Json, ResponseWriter, require_whole_calls
from colibri_client.chat.messages import Call, CallDelta
from colibri_client.chat.tools.deltas import arguments_json
from colibri_client.chat.tools.syntax import without_marks
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import FullPiece, Logprobs, Report, joined


@dataclass
class _Progress:
    """How far one choice has been written."""

    index: int
    report: Report
    has_begun: bool = False
    has_called: bool = False
    calls: int = 0
    characters: int = 0


class _Writer(ResponseWriter):
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    def __init__(
        self, runner: Runner, choices: list[Choice], samples: int, has_logprobs: bool, has_usage: bool
    ) -> None:
        """Each prompt has `samples` of the choices, in a row."""
        self._head = {"id": self.prefix + secrets.token_hex(12), "created": int(time.time()), "model": runner.name}
        self._choices = [_Progress(index, each.report) for index, each in enumerate(choices)]
        self._unfinished = len(choices)
        self._samples = samples
        self._has_usage = has_usage
        self._spelling = runner.tokenizer.guidance if has_logprobs else None

    @abstractmethod
    def _content(self, choice: _Progress, piece: FullPiece, is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: _Progress, each: tuple[Logprobs, ...]) -> Json: ...

    def _bytes(self, token: int) -> bytes:
        assert self._spelling
        data = self._spelling.decode_bytes([token])
        return without_marks(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _written(self, choice: _Progress, piece: FullPiece, is_whole: bool) -> Json:
        choice.has_called |= bool(piece.calls)
        ends_in_calls = choice.has_called and piece.finish_reason == "stop"
        return {
            "index": choice.index,
            **self._content(choice, piece, is_whole),
            "logprobs": self._logprobs(choice, piece.logprobs) if self._spelling else None,
            "finish_reason": "tool_calls" if ends_in_calls else piece.finish_reason,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it gets."""
        reports = [choice.report for choice in self._choices]
        prompts = reports[:: self._samples]
        prompt_tokens = sum(each.prompt_tokens for each in prompts)
        sampled_tokens = sum(each.sampled_tokens for each in reports)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sampled_tokens,
            "total_tokens": prompt_tokens + sampled_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        require_whole_calls(piece)
        head = self._head | {"object": self.kinds[1]}
        yield head | {"choices": [self._written(self._choices[choice], piece, is_whole=False)]}
        self._unfinished -= bool(piece.finish_reason)
        if not self._unfinished and self._has_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def whole(self, answers: list[list[FullPiece]]) -> Json:
        written = [
            self._written(choice, joined(pieces), is_whole=True)
            for choice, pieces in zip(self._choices, answers, strict=True)
        ]
        return self._head | {"object": self.kinds[0], "choices": written, "usage": self._usage()}


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_json(call)}}


def _call_delta(choice: _Progress, delta: CallDelta) -> Json:
    choice.calls += delta.is_first
    written: Json = {"index": choice.calls - 1, "function": {"arguments": delta.arguments}}
    if delta.is_first:
        written |= {"id": delta.id, "type": "function", "function": {"name": delta.name, "arguments": delta.arguments}}
    return written


class ChatWriter(_Writer):
    prefix = "chatcmpl-"
    kinds = ("chat.completion", "chat.completion.chunk")

    def _content(self, choice: _Progress, piece: FullPiece, is_whole: bool) -> Json:
        calls = list(map(_call, piece.calls)) if is_whole else [_call_delta(choice, x) for x in piece.call_deltas]
        message: Json = {} if choice.has_begun else {"role": "assistant", "content": None if calls else ""}
        choice.has_begun = True
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        return {"message" if is_whole else "delta": message | {key: part for key, part in parts.items() if part}}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _logprobs(self, choice: _Progress, each: tuple[Logprobs, ...]) -> Json:
        entries = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*other) for other in best]}
            for token, chosen, best in each
        ]
        return {"content": entries}


class CompletionWriter(_Writer):
    prefix = "cmpl-"
    kinds = ("text_completion", "text_completion")

    def _content(self, choice: _Progress, piece: FullPiece, is_whole: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, choice: _Progress, each: tuple[Logprobs, ...]) -> Json:
        offsets = []
        for token, _, _ in each:
            offsets.append(choice.characters)
            choice.characters += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))  # those that start one
        return {
            "tokens": [self._text(token) for token, _, _ in each],
            "token_logprobs": [chosen for _, chosen, _ in each],
            "top_logprobs": [{self._text(other): logprob for other, logprob in best} for _, _, best in each],
            "text_offset": offsets,
        }
