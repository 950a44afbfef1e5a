"""A sequence whose state is spread over the stages. What it keeps itself is that of the MTP layer, if there is one."""

import itertools
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from colibri_client.distributed.messages import Position, SentChunk
from colibri_client.distributed.pipeline import Pipeline, SentPass
from colibri_client.distributed.stage import Lookup, Reservation, Reserved
from colibri_client.runtime.batch import Carried, Chunk
from colibri_client.runtime.kv import KVSpace
from colibri_client.runtime.sequence import Sequence

_numbers = itertools.count()


class _InFlight(NamedTuple):
    sent: SentPass
    place: int  # among that pass's chunks
    rows: slice


class ClusterSequence(Sequence):
    """`tokens` are those that have come back from the stages, and `ahead` more are on their way through them."""

    def __init__(self, space: KVSpace, pipeline: Pipeline) -> None:
        super().__init__(space)
        self._pipeline = pipeline
        self._key = next(_numbers)
        self._in_flight = deque[_InFlight]()
        self._reserved = 0  # the length that every stage has blocks for
        self._may_have_spares = True
        self._frees_spares = self._is_closed = False

    @property
    def _position(self) -> Position:
        return Position(self._key, len(self.tokens) + self.ahead)

    def resume(self, prompt: list[int], salt: str = "", branches: Collection[int] = (), most: int | None = None) -> int:
        """Each daemon has a prefix cache of its own, so all go back to the longest prefix that all of them have."""
        while True:
            known = super().resume(prompt, salt, branches, most)
            lookup = Lookup(prompt, self.images.spans, salt, [*branches], known, self.snapshots_due)
            most = min(self._pipeline.ask("resume", self._key, lookup))
            if most == known:
                return known
            super().close()
            self._start()

    def _reserve_on_stages(self, kind: Reservation, tokens: int) -> int:
        reserved: list[Reserved] = self._pipeline.ask("reserve", self._position, kind, tokens)
        self._reserved = min(each.length for each in reserved)
        return min(each.draft for each in reserved)

    def _has_room(self, tokens: int) -> bool:
        return self._position.tokens + tokens <= self._reserved

    def reserve_prompt(self, tokens: int) -> None:
        super().reserve_prompt(tokens)
        if self.images.spans:
            self._pipeline.tell("place_images", self._position, self.images.spans)
        self._reserve_on_stages("prompt", tokens)

    def reserve_chunk(self, tokens: int) -> int:
        """To ask the stages would empty the pipeline. They have reserved the prompt, or else free its windows."""
        return self.images.chunk_size(self._position.tokens, tokens) if self.ahead else super().reserve_chunk(tokens)

    def reserve_draft(self, tokens: int) -> int:
        tokens = super().reserve_draft(tokens)
        needs_spares = bool(tokens and self.max_draft)
        self._may_have_spares |= needs_spares
        if needs_spares or not self._has_room(1 + tokens):
            return self._reserve_on_stages("draft", tokens)
        return tokens

    def free_spares(self) -> bool:
        self._frees_spares, self._may_have_spares = self._frees_spares or self._may_have_spares, False
        return super().free_spares()

    def to_send(self, chunk: Chunk) -> SentChunk:
        frees_spares, self._frees_spares = self._frees_spares and not chunk.drafted, False
        return SentChunk(self._position, chunk.tokens, chunk.drafted, frees_spares)

    def note_sent(self, sent: SentPass, place: int, rows: slice) -> None:
        self._in_flight.append(_InFlight(sent, place, rows))
        self.ahead += rows.stop - rows.start

    def receive(self, check: Callable[[], None] | None) -> Carried:
        """Wait for its oldest chunk that is on its way, and return that chunk's rows."""
        sent, place, rows = self._in_flight[0]
        outcome = sent.outcome(check)
        self._in_flight.popleft()
        self.ahead -= rows.stop - rows.start
        self._reserved = outcome.lengths[place]
        return {name: values[rows] for name, values in outcome.carried.items()}

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self.ahead and not any(each.sent.is_shared for each in self._in_flight):
                self._pipeline.abandon(self._key)
            self._pipeline.tell("close_sequence", self._position)
        self._in_flight.clear()
        self.ahead = 0
        super().close()
