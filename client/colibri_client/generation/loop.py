"""One answer, from its prompt's tokens to its last piece of text."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_client.batch import Chunk
from colibri_client.engine import Engine
from colibri_client.generation.drafts import Drafter
from colibri_client.generation.options import Options
from colibri_client.generation.sampling import sample
from colibri_client.generation.stops import StopScanner
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.kv import Sequence

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """Whole characters. Only an answer's last piece has a `finish_reason`, and only it may have no text."""

    text: str
    token_ids: tuple[int, ...]  # those sampled since the last piece, without the one that ends the turn
    finish_reason: FinishReason | None = None


class Report(msgspec.Struct):
    """What `run --json` prints. It fills as the answer goes."""

    text: str = ""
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


@dataclass
class Decoding:
    engine: Engine
    tokenizer: Tokenizer
    context: int
    prefill_chunk: int

    def pieces(self, sequence: Sequence, prompt: list[int], options: Options, report: Report) -> Iterator[Piece]:
        decode, stops = self.tokenizer.text_stream(), StopScanner(options.stop)
        shown = 0

        def piece(text: str, finish_reason: FinishReason | None) -> Piece:
            nonlocal shown
            token_ids, shown = tuple(report.token_ids[shown:]), len(report.token_ids)
            report.text, report.finish_reason = report.text + text, finish_reason
            return Piece(text, token_ids, finish_reason)

        for token in self._tokens(sequence, prompt, options, report):
            is_end = token in self.tokenizer.end_tokens
            if is_end and not options.ignore_eos:
                yield piece(stops.flush(), "stop")
                return
            report.token_ids.append(token)
            text = "" if is_end else stops.feed(decode(token))
            if stops.has_stopped:
                yield piece(text, "stop")
                return
            if len(report.token_ids) == options.max_tokens or len(prompt) + len(report.token_ids) > self.context:
                yield piece(text + stops.flush(), "length")
                return
            if text:
                yield piece(text, None)

    def _tokens(self, sequence: Sequence, prompt: list[int], options: Options, report: Report) -> Iterator[int]:
        """Never ends. The clocks leave out the time that the reader takes."""
        started = time.perf_counter()
        # The last token is always computed, for its logits.
        report.prompt_tokens, report.cached_tokens = len(prompt), sequence.keep_prefix_of(prompt[:-1])
        for start in range(report.cached_tokens, len(prompt), self.prefill_chunk):
            end = start + self.prefill_chunk
            logits = self._forward(Chunk(sequence, prompt[start:end], int(end >= len(prompt))), report)
        token = sample(logits[0], options, len(sequence.tokens))
        report.prefill_seconds = time.perf_counter() - started
        yield token
        drafter = Drafter([*prompt, token], options.draft)
        last_position = min(self.context, len(prompt) + (options.max_tokens or self.context) - 1)
        while True:
            started, position = time.perf_counter(), len(sequence.tokens) + 1
            draft = drafter.draft(room=last_position - position)
            logits = self._forward(Chunk(sequence, [token, *draft], 1 + len(draft)), report)
            drafter.note_time(len(draft), time.perf_counter() - started)
            tokens: list[int] = []
            while tokens == draft[: len(tokens)] and len(tokens) <= len(draft):
                tokens.append(sample(logits[len(tokens)], options, position + len(tokens)))
                drafter.append(tokens[-1])
            del sequence.tokens[position + len(tokens) - 1 :]  # the rest of the draft was wrong
            report.decode_seconds += time.perf_counter() - started
            report.drafted_tokens += len(draft)
            report.accepted_tokens += len(tokens) - 1
            for token in tokens:
                report.decoded_tokens += 1
                yield token

    def _forward(self, chunk: Chunk, report: Report) -> NDArray[np.float32]:
        tally = self.engine.experts.tally
        hits, misses = tally.hits, tally.misses
        logits = self.engine.forward([chunk])
        report.forwards += 1
        report.expert_hits += tally.hits - hits
        report.expert_misses += tally.misses - misses
        return logits[:, : self.tokenizer.size]
