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
from colibri_client.generation.mtp import HeadDrafts
from colibri_client.generation.options import Options
from colibri_client.generation.reasoning import ReasoningScanner
from colibri_client.generation.sampling import sample
from colibri_client.generation.stops import StopScanner
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.kv import Sequence

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """Whole characters, of the answer or of the reasoning before it. Only the last piece has a `finish_reason`."""

    text: str
    token_ids: tuple[int, ...]  # those sampled since the last piece, without the one that ends the turn
    finish_reason: FinishReason | None = None
    reasoning: str = ""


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


@dataclass
class Decoding:
    engine: Engine
    tokenizer: Tokenizer
    context: int
    prefill_chunk: int

    def pieces(self, sequence: Sequence, prompt: list[int], options: Options, report: Report) -> Iterator[Piece]:
        decode, stops = self.tokenizer.text_stream(), StopScanner(options.stop)
        reasoning, shown = ReasoningScanner(self.tokenizer, prompt, options.raw), 0

        def piece(text: str, finish_reason: FinishReason | None, thought: str = "") -> Piece:
            nonlocal shown
            token_ids, shown = tuple(report.token_ids[shown:]), len(report.token_ids)
            report.text, report.finish_reason = report.text + text, finish_reason
            report.reasoning += thought
            return Piece(text, token_ids, finish_reason, thought)

        for token in self._tokens(sequence, prompt, options, report):
            is_end = token in self.tokenizer.end_tokens
            if is_end and not options.ignore_eos:
                yield piece(stops.flush(), "stop")
                return
            report.token_ids.append(token)
            thought, text = ("", "") if is_end else reasoning.split(token, decode(token))
            text = stops.feed(text)
            if stops.has_stopped:
                yield piece(text, "stop")
                return
            if len(report.token_ids) == options.max_tokens or len(prompt) + len(report.token_ids) > self.context:
                yield piece(text + stops.flush(), "length", thought)
                return
            if text or thought:
                yield piece(text, None, thought)

    def _tokens(self, sequence: Sequence, prompt: list[int], options: Options, report: Report) -> Iterator[int]:
        """Never ends. The clocks leave out the time that the reader takes."""
        started = time.perf_counter()
        head = HeadDrafts(self.engine, sequence, options, self.tokenizer.size) if self.engine.decoder.mtp else None
        report.prompt_tokens, report.cached_tokens = len(prompt), sequence.resume(prompt) if options.prompt_cache else 0
        sequence.reserve(len(prompt) - report.cached_tokens)  # one that can't fit is refused now, not hours into it

        def settle(following: list[int]) -> None:
            if head:
                head.follow(following)
            if options.prompt_cache:
                sequence.commit()

        for start in range(report.cached_tokens, len(prompt), self.prefill_chunk):
            end = start + self.prefill_chunk
            logits = self._forward(Chunk(sequence, prompt[start:end], int(end >= len(prompt))), report)
            token = prompt[end] if end < len(prompt) else sample(logits[0], options, len(prompt))
            settle([*prompt[start + 1 : end], token])
        report.prefill_seconds = time.perf_counter() - started
        yield token
        drafter = Drafter([*prompt, token], options.draft, head)
        last_position = min(self.context, len(prompt) + (options.max_tokens or self.context) - 1)
        while True:
            started, position = time.perf_counter(), len(sequence.tokens) + 1
            draft = drafter.draft(room=last_position - position)
            drafted = time.perf_counter()
            logits = self._forward(Chunk(sequence, [token, *draft], 1 + len(draft)), report)
            drafter.note_time(len(draft), time.perf_counter() - drafted)
            tokens: list[int] = []
            while tokens == draft[: len(tokens)] and len(tokens) <= len(draft):
                tokens.append(sample(logits[len(tokens)], options, position + len(tokens)))
                drafter.append(tokens[-1])
            del sequence.tokens[position + len(tokens) - 1 :]  # the rest of the draft was wrong
            settle(tokens)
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
