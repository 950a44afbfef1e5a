"""Showing an answer, and what it cost."""

import sys
from collections.abc import Iterator

from colibri_client.generation.loop import Piece, Report
from colibrid.sizes import format_size

# A model can be talked into writing escape sequences, and a terminal would obey them.
_WITHOUT_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def print_answer(pieces: Iterator[Piece]) -> None:
    is_terminal, last = sys.stdout.isatty(), "\n"
    try:
        for piece in pieces:
            text = piece.text.translate(_WITHOUT_CONTROLS) if is_terminal else piece.text
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
            last = text or last
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def context_notice(report: Report, context: int) -> str | None:
    is_full = report.finish_reason == "length" and report.prompt_tokens + len(report.token_ids) > context
    return f"The answer was cut off: the context of {context} tokens is full." if is_full else None


def _rate(tokens: int, seconds: float) -> str:
    return f"in {seconds:.2f} s ({tokens / seconds:.1f} tokens/s)" if seconds else "in 0 s"


def timings(report: Report) -> str:
    drafts = f", {report.accepted_tokens} of {report.drafted_tokens} drafts accepted" * bool(report.drafted_tokens)
    computed = report.prompt_tokens - report.cached_tokens
    return (
        f"prompt:  {report.cached_tokens} tokens cached, {computed} {_rate(computed, report.prefill_seconds)}\n"
        f"answer:  {len(report.token_ids)} tokens {_rate(report.decoded_tokens, report.decode_seconds)}{drafts}\n"
        f"experts: {report.expert_hits} hits, {report.expert_misses} misses, {format_size(report.bytes_read)} read"
    )
