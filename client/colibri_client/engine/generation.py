"""One request's progress, from its prompt's tokens to its last piece. Any number of them can share a forward pass."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.parser import ToolCallParser
from colibri_client.engine.engine import Engine
from colibri_client.engine.mtp import HeadDrafts
from colibri_client.engine.vision import Vision, spans_in
from colibri_client.generation.drafts import MAX_DRAFT_TOKENS, Drafter
from colibri_client.generation.options import Options
from colibri_client.generation.output import OutputProcessor
from colibri_client.generation.reasoning_budget import budget_for
from colibri_client.generation.report import FinishReason, FullPiece, Report
from colibri_client.generation.sampling import Sampler, logprobs_of
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.images import Images
from colibri_kernels.common.layout import KV_BLOCK

_MIN_SHARED_TOKENS = 2 * KV_BLOCK  # a shorter shared prefix is not worth waiting for


class Generation:
    """Call `begin`. Then, until it is finished: get its `next_chunk`, compute that, and `process_logits`. Then `close`.

    A chunk that is never computed does no harm. The decode clock stops between `process_logits` and the next chunk.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        options: Options,
        context: int,
        report: Report,
        calls: ToolCallParser | None,
        vision: Vision,
        branches: Collection[int] = (),
    ) -> None:
        self.prompt = prompt
        self._vision = vision
        self._prepared = spans_in(prompt, tokenizer.control_tokens)
        self._images = Images([*self._prepared])
        self.keys = self._images.keys(prompt)  # by which the prefix cache knows it
        self.report = report
        self._options = options
        # Another question may well be asked about the same image.
        self._branches = [*branches, *(span.stop for span in self._images.spans[-1:] if branches)]
        self._vocabulary = tokenizer.size
        self._sampler = Sampler(tokenizer, prompt, options, calls.markers if calls else ())
        self._output = OutputProcessor(tokenizer, prompt, options, report, calls, self._sampler.constraint)
        self._budget = budget_for(tokenizer, prompt, options)
        self._forced: list[int] = []  # by the grammar, after `_token`
        self._last_position = min(context, len(prompt) + (options.max_tokens or context) - 1)
        self._resources = ExitStack()
        self._token: int | None = None  # sampled, and not yet computed
        self._history = prompt  # what must be computed before it can go on
        self.prompt_done = 0  # tokens, for other threads to read
        report.prompt_tokens = len(prompt)

    def begin(self, engine: Engine, check: Callable[[], None] | None = None) -> None:
        """This runs the vision tower, if need be. `check` may raise, to give that up."""
        self._started = time.perf_counter()
        self.engine = engine
        self._sequence = sequence = self._resources.enter_context(engine.new_sequence())
        sequence.images = self._images
        self._mtp = HeadDrafts(engine, sequence, self._options, self._vocabulary) if engine.decoder.mtp else None
        cached = 0
        if self._options.prompt_cache:
            cached = sequence.resume(self._history, self._options.cache_salt, self._branches)
        if not self.report.forwards:  # or it was preempted, and has found its own tokens
            self.report.cached_tokens = self.prompt_done = cached
        self._embed_images(check)
        sequence.reserve_prompt(self.prompt_left)
        self._resources.callback(engine.note_prefill, None)

    def _embed_images(self, check: Callable[[], None] | None) -> None:
        if spans := [span for span in self._prepared if span.stop > len(self._sequence.tokens)]:
            salt = self._options.cache_salt if self._options.prompt_cache else None
            images = [self._prepared[span] for span in spans]
            embeddings = self._vision.embed(images, self.engine.decoder.embedding.columns, salt, check)
            self._images.embeddings.update(zip(spans, embeddings, strict=True))
            self._resources.callback(self._images.embeddings.clear)

    @property
    def prompt_left(self) -> int:
        return max(0, len(self._history) - len(self._sequence.tokens))

    @property
    def prompt_unsent(self) -> int:
        """Of that, what is not on its way through a cluster's stages."""
        return max(0, self.prompt_left - self._sequence.ahead)

    @property
    def is_ready(self) -> bool:
        """Whether it has a next chunk. A prompt's chunks may follow one another, but a token waits for the last."""
        return not self._sequence.ahead or self.prompt_unsent > 0

    @property
    def has_grammar(self) -> bool:
        """If so, `process_logits` computes masks, which can be slow. It may run in any thread."""
        return bool(self._options.grammar)

    def shares_pending_prefix(self, other: "Generation") -> bool:
        """Whether the other, which has begun, is about to compute blocks that this one could then reuse."""
        end = len(other._sequence.tokens) + _MIN_SHARED_TOKENS
        is_shared = self._options.prompt_cache and other._options.prompt_cache
        is_shared = is_shared and self._options.cache_salt == other._options.cache_salt
        return is_shared and end <= len(other.prompt) and self.keys[:end] == other.keys[:end]

    def next_chunk(self, prompt_tokens: int, is_alone: bool = True) -> Chunk:
        """Up to `prompt_tokens` of the prompt, or else the last sampled token and a draft.

        It drafts only when alone: a shared pass is full enough, and its time says nothing of a draft's cost.
        """
        sequence = self._sequence
        done = len(sequence.tokens) + sequence.ahead
        if self.prompt_left:
            count = sequence.reserve_chunk(min(prompt_tokens, self.prompt_unsent))
            return Chunk(sequence, self._history[done : done + count], int(count == self.prompt_unsent))
        assert self._token is not None
        self._started = time.perf_counter()
        room = min(self._last_position - done - 1, sequence.max_draft or MAX_DRAFT_TOKENS)
        draft = self._forced[:room]
        self._draft_time = None
        if not (is_alone or draft):
            sequence.free_spares()
        elif not draft:
            draft = self._drafter.draft(room)
            self._draft_time = time.perf_counter()
        draft = draft[: sequence.reserve_draft(len(draft))]  # here, so that a refusal ends this answer and not the pass
        return Chunk(sequence, [self._token, *draft], 1 + len(draft), len(draft))

    def process_logits(self, chunk: Chunk, logits: NDArray[np.float32]) -> list[FullPiece]:
        logits = logits[:, : self._vocabulary]
        if len(self._sequence.tokens) > len(self._history):
            pieces = self._process_decode(chunk.tokens[1:], logits)
        else:
            pieces = self._process_prefill(chunk, logits)
        if self._options.draft and not self.prompt_left and not self.report.finish_reason:
            self._forced = self._sampler.forced()
        return pieces

    def _process_prefill(self, chunk: Chunk, logits: NDArray[np.float32]) -> list[FullPiece]:
        end = len(self._sequence.tokens)
        token, piece = (self._history[end], None) if self.prompt_left else self._sample(logits[0], end)
        self._commit([*chunk.tokens[1:], token])
        self.prompt_done = min(len(self.prompt), end)
        now = time.perf_counter()
        self.report.prefill_seconds += now - self._started
        self._started = now
        if not self.prompt_left:
            self._images.embeddings.clear()
            self._token, self._drafter = token, Drafter([*self._history, token], self._options.draft, self._mtp)
        return [piece] if piece else []

    def _process_decode(self, draft: list[int], logits: NDArray[np.float32]) -> list[FullPiece]:
        if self._draft_time:
            self._drafter.note_time(len(draft), time.perf_counter() - self._draft_time)
        report = self.report
        position = len(self._sequence.tokens) - len(draft)
        tokens = list[int]()
        pieces = list[FullPiece]()
        # Sample at each position for as long as the draft has been right.
        while tokens == draft[: len(tokens)] and len(tokens) <= len(draft) and not report.finish_reason:
            self._token, piece = self._sample(logits[len(tokens)], position + len(tokens))
            self._drafter.append(self._token)
            tokens.append(self._token)
            if piece:
                pieces.append(piece)
        self._sequence.accept(len(tokens))  # the rest of the draft was wrong
        self._commit(tokens)
        report.decode_seconds += time.perf_counter() - self._started
        report.decoded_tokens += len(tokens)
        report.drafted_tokens += len(draft)
        report.accepted_tokens += len(tokens) - 1
        return pieces

    def _sample(self, logits: NDArray[np.float32], position: int) -> tuple[int, FullPiece | None]:
        token = self._sampler.choose(self._budget.limited(logits), position)
        count = self._options.logprobs
        self._budget.count(token)
        ending: FinishReason | None = "length" if position >= self._last_position else None
        logprobs = None if count is None else logprobs_of(logits, token, count)
        return token, self._output.add(token, logprobs, "stop" if self._sampler.is_complete else ending)

    def _commit(self, following: list[int]) -> None:
        """Publish the KV blocks that are now full. `following` has the token after each one that was computed."""
        if self._mtp:
            self._mtp.follow(following)
        if self._options.prompt_cache:
            self._sequence.commit(following[-1])

    def preempt(self) -> None:
        """Give its KV state back. The next `begin` finds it again, or computes it."""
        if self._token is not None:
            self._history = [*self._sequence.tokens, self._token]
            self._token = None
        self.close()

    def close(self) -> None:
        self._resources.close()


def forward(
    engine: Engine, chunks: Mapping[Generation, Chunk], check: Callable[[], None] | None = None
) -> list[NDArray[np.float32]]:
    """Each chunk's logits, from one pass. `check` may raise, to give the pass up."""
    done = left = 0  # prompt tokens, for `status`
    for generation, chunk in chunks.items():
        if generation.prompt_left:
            done += len(chunk.sequence.tokens)
            left += generation.prompt_left
    engine.note_prefill((done, done + left) if left else None)
    before = engine.spent
    logits = engine.forward(list(chunks.values()), check)
    parts = []
    disk, experts, attention, hits, misses = engine.spent.since(before)
    for generation, chunk in chunks.items():
        generation.report.disk_wait_seconds += disk
        generation.report.expert_seconds += experts
        generation.report.attention_seconds += attention
        generation.report.forwards += 1
        generation.report.expert_hits += hits
        generation.report.expert_misses += misses
        parts.append(logits[: chunk.outputs])
        logits = logits[chunk.outputs :]
    return parts
