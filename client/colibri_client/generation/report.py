"""The pieces of an answer, and the report of its tokens and timings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from colibri_client.chat.messages import Call, CallDelta
from colibrid.common.sizes import format_size

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """As the model gave them, before any bias, penalty, grammar or temperature."""

    token: int
    chosen: float
    best: list[tuple[int, float]]


class TextDelta(NamedTuple):
    kind: Literal["reasoning", "text"]
    text: str


@dataclass(frozen=True)
class Piece:
    """Whole characters, of the answer or of the reasoning before it. Only the last piece has a `finish_reason`."""

    text: str
    token_ids: tuple[int, ...]  # those sampled since the last piece, without the one that ends the turn
    finish_reason: FinishReason | None = None
    reasoning: str = ""


@dataclass(frozen=True)
class FullPiece(Piece):
    """With what only the HTTP API can ask for."""

    calls: tuple[Call, ...] = ()  # they follow the text
    logprobs: tuple[Logprobs, ...] = ()
    stop_string: str | None = None
    call_deltas: tuple[CallDelta, ...] = ()  # for a stream: the same calls, and one that is still being written

    def deltas(self) -> Iterator[TextDelta | CallDelta]:
        """In the order of writing: a call that was open ends before any text."""
        yield from (delta for delta in self.call_deltas if not delta.is_first)
        if self.reasoning:
            yield TextDelta("reasoning", self.reasoning)
        if self.text:
            yield TextDelta("text", self.text)
        yield from (delta for delta in self.call_deltas if delta.is_first)


def joined(pieces: list[FullPiece]) -> FullPiece:
    """A whole answer as one piece."""
    return FullPiece(
        text="".join(piece.text for piece in pieces),
        token_ids=tuple(token for piece in pieces for token in piece.token_ids),
        finish_reason=pieces[-1].finish_reason,
        reasoning="".join(piece.reasoning for piece in pieces),
        calls=tuple(call for piece in pieces for call in piece.calls),
        logprobs=tuple(each for piece in pieces for each in piece.logprobs),
        stop_string=pieces[-1].stop_string,
    )


class Report(msgspec.Struct):
    """What `run --json` prints. It fills as the answer goes."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = []
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    forwards: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    bytes_read: int = 0
    decoded_tokens: int = 0  # after the first
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    disk_wait_seconds: float = 0.0
    expert_seconds: float = 0.0
    attention_seconds: float = 0.0

    @property
    def sampled_tokens(self) -> int:
        """With the one that ends the turn."""
        return self.decoded_tokens + bool(self.token_ids or self.finish_reason)

    @property
    def seconds_by_stage(self) -> dict[str, float]:
        """Where its time went."""
        known = {
            "disk wait": self.disk_wait_seconds,
            "experts": self.expert_seconds,
            "attention": self.attention_seconds,
        }
        return known | {"the rest": max(0.0, self.prefill_seconds + self.decode_seconds - sum(known.values()))}


def _rate(tokens: int, seconds: float) -> str:
    return f"in {seconds:.2f} s ({tokens / seconds:.1f} tokens/s)" if seconds else "in 0 s"


def timings(report: Report) -> str:
    drafts = f", {report.accepted_tokens} of {report.drafted_tokens} drafts accepted" if report.drafted_tokens else ""
    computed = report.prompt_tokens - report.cached_tokens
    return (
        f"prompt:  {report.cached_tokens} tokens cached, {computed} {_rate(computed, report.prefill_seconds)}\n"
        f"answer:  {len(report.token_ids)} tokens {_rate(report.decoded_tokens, report.decode_seconds)}{drafts}\n"
        f"experts: {report.expert_hits} hits, {report.expert_misses} misses, {format_size(report.bytes_read)} read\n"
        f"time:    {', '.join(f'{name} {seconds:.2f} s' for name, seconds in report.seconds_by_stage.items())}"
    )
