"""Showing an answer, and what it cost."""

import sys
from collections.abc import Iterator
from typing import TextIO

import click

from colibri_client.chat.context import Context
from colibri_client.generation.report import Piece, Report
from colibrid.common.terminal import print_json

# A model can be talked into writing escape sequences, and a terminal would obey them.
_WITHOUT_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


class _Stream:
    def __init__(self, stream: TextIO, is_dim: bool = False) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._is_dim = is_dim
        self._last = "\n"

    def write(self, text: str) -> None:
        if shown := text.translate(_WITHOUT_CONTROLS) if self._is_terminal else text:
            self._last = shown
            self._stream.buffer.write(
                (click.style(shown, dim=True) if self._is_terminal and self._is_dim else shown).encode()
            )
            self._stream.buffer.flush()

    def end_line(self) -> None:
        if not self._last.endswith("\n"):
            self.write("\n")


def print_answer(pieces: Iterator[Piece]) -> None:
    """Reasoning is not the result, so it goes to stderr."""
    reasoning = _Stream(sys.stderr, is_dim=True)
    answer = _Stream(sys.stdout)
    try:
        for piece in pieces:
            reasoning.write(piece.reasoning)
            if piece.text:
                reasoning.end_line()
                answer.write(piece.text)
    finally:
        reasoning.end_line()
        answer.end_line()


def print_text(text: str) -> None:
    _Stream(sys.stdout).write(text)


def print_prompt(text: str, tokens: list[int], as_json: bool) -> None:
    if as_json:
        print_json({"prompt": text, "token_ids": tokens})
    else:
        print_text(text)


def ending_notice(report: Report, context: Context, advice: str = "") -> str | None:
    """`advice` is for a context that is full, if that has none of its own."""
    if report.finish_reason == "length" and report.prompt_tokens + len(report.token_ids) > context.tokens:
        notice = f"The answer was cut off: the context of {context.tokens} tokens is full."
        advice = context.advice or advice
        return f"{notice} {advice}." if advice else notice
    return "The model stopped before it had finished reasoning." if report.reasoning and not report.text else None
