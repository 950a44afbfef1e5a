"""A sequence's state: paged KV blocks that each hold every layer for their positions, and any recurrent state.

A sequence starts with what the daemon's prefix cache has for its prompt. It writes only its last blocks, and commits
each one that fills: from then on that block is read-only, and any of this user's sequences may share it.
"""

import hashlib
from collections.abc import Collection
from typing import Self

import numpy as np

from colibri_client.runtime.images import Images
from colibri_client.runtime.kv import KVSpace, PartialBlock, packed
from colibri_client.runtime.recurrent import RecurrentState
from colibri_kernels.common.layout import KV_BLOCK, Floats2D, Ints1D, ceil_div
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol

_BLOCKS_PER_REQUEST = 2048
SNAPSHOT_INTERVAL = 4096
MIN_SNAPSHOT_TOKENS = 2 * KV_BLOCK  # Fewer are computed about as fast as a snapshot is written and read.
MAX_RECURRENT_DRAFT = 3  # Each drafted token needs a copy of the state, which may be 60 to 190 MB.


def common_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Sequence:
    """The tokens that have been computed, and their state. It keeps its memory until it is closed."""

    def __init__(self, space: KVSpace) -> None:
        self._space = space
        self.images = Images()  # Give it any before its first token.
        self._start()

    def _start(self) -> None:
        space = self._space
        self.tokens: list[int] = []
        self.ahead = 0  # the tokens after those, which are on their way through a cluster's stages
        self.table: Ints1D = np.zeros(0, np.int64)  # the block table: each block's address
        self.states: Floats2D | None = None  # of the latest chunk's tokens, if the model has an MTP head
        self.number = space.open(self)
        self._recurrent = RecurrentState(space, space.states, self.number) if space.states else None
        self._committed_blocks = 0
        self._final_tokens = 0  # the length at the last `commit`
        self._following: list[int] = []  # the token after those, where their state depends on it
        self._pass_start = 0
        self.snapshots_due: set[int] = set()  # positions
        self._latest_snapshot = 0
        self._kept_blocks = (0, 0)  # the window before the last place where a later prompt may branch off
        self._trimmed_blocks = 0  # the first so many may have lost their windows
        self._salt = b""

    @property
    def space(self) -> KVSpace:
        return self._space

    def resume(self, prompt: list[int], salt: str = "", branches: Collection[int] = (), most: int | None = None) -> int:
        """Reuse the longest cached prefix of the prompt, of up to `most` tokens, and return its length.

        The last token is never reused, since its logits are wanted. Only blocks that were computed with the same salt
        are found, and the blocks that this sequence commits are found only with that salt. `branches` are positions
        where later prompts are likely to part from this one, so that a snapshot or a window is worth keeping there.
        """
        self._salt = hashlib.sha256(salt.encode()).digest() if salt else b""
        self.reserve(0)  # recurrent state first, since matched blocks may take all the room that is left
        length = len(prompt)
        prompt = prompt if most is None else prompt[: most + 1]
        keys = self.images.keys(prompt)
        found: list[int] = []
        for start in range(0, len(prompt), _BLOCKS_PER_REQUEST * KV_BLOCK):
            if len(found) * KV_BLOCK == start:
                part = keys[start : start + _BLOCKS_PER_REQUEST * KV_BLOCK + 1]
                found += self._space.ask_for_blocks(protocol.MatchKV(self.number, packed(part), self._salt))
        last = max(0, max(branches, default=0)) // KV_BLOCK
        self._kept_blocks = (max(0, last - self._space.windows.blocks), last)
        if self._recurrent:
            self._resume_at_snapshot(
                self._recurrent, prompt, found, {*branches, *range(SNAPSHOT_INTERVAL, length, SNAPSHOT_INTERVAL)}
            )
        else:
            if self._space.windows.ranges:
                restored = self._space.ask(protocol.RestoreWindow(self.number), protocol.Restored)
                del found[restored.tokens // KV_BLOCK :]
            self._resume_after_blocks(prompt, found)
        return len(self.tokens)

    def _adopt(self, blocks: list[int]) -> None:
        self.table = np.array(blocks, np.int64)
        self._committed_blocks = len(blocks)

    def _resume_after_blocks(self, prompt: list[int], found: list[int]) -> None:
        space = self._space
        self._adopt(found)
        self.tokens = prompt[: len(found) * KV_BLOCK]
        tail = space.tail
        if tail and tail.number == len(found) and tail.salt == self._salt:
            kept = min(common_length(tail.keys, self.images.keys(prompt)) - space.lookahead, len(prompt) - 1)
            if kept > len(self.tokens):
                self.reserve(1)
                space.blocks.at(self.table[-1])[:] = tail.state
                self.tokens = prompt[:kept]

    def _resume_at_snapshot(self, state: RecurrentState, prompt: list[int], found: list[int], due: set[int]) -> None:
        matched = len(found) * KV_BLOCK
        end = min(matched + KV_BLOCK, len(prompt) - 1) + self._space.lookahead
        position = self._latest_snapshot = state.restore(self.images.keys(prompt[matched:end], matched))
        if position:
            self._adopt(found[: (position - 1) // KV_BLOCK])
            self.tokens = prompt[:position]
            self.reserve(0)
            self._space.blocks.at(self.table[-1])[:] = state.last_block(position)
        # Two prompts have now parted here, so a third may well do the same.
        if all(abs(matched - other) >= MIN_SNAPSHOT_TOKENS for other in (position, *due)):
            due.add(matched)
        self.snapshots_due = {each for each in due if each > position and each >= MIN_SNAPSHOT_TOKENS}

    def passed_blocks(self, position: int) -> int:
        """The first blocks, which no sliding window reads from this position on. The daemon may free their pages."""
        windows = self._space.windows
        return max(0, position // KV_BLOCK - windows.blocks) if windows.ranges else 0

    def reserve_prompt(self, tokens: int) -> None:
        """So that one that can't fit is refused now, not hours into it. With windows, most is freed on the way."""
        self.reserve(min(1, tokens) if self._space.windows.ranges else tokens)

    def reserve_chunk(self, tokens: int) -> int:
        """Make room for as many of these as fit, and return their number. It raises if none does.

        The number is larger if the chunk would otherwise be a part of an image that can't be split.
        """
        while True:
            count = self.images.chunk_size(len(self.tokens), tokens)
            try:
                self.reserve(count)
            except ColibriError:
                if tokens <= 1:
                    raise
                tokens //= 2
            else:
                return count

    def reserve(self, tokens: int) -> None:
        """Make room for this many more tokens."""
        if self._recurrent:
            self._recurrent.reserve()
        missing = ceil_div(len(self.tokens) + tokens, KV_BLOCK) - len(self.table)
        if missing <= 0:
            return
        self._trimmed_blocks = self.passed_blocks(len(self.tokens))
        request = protocol.GrowKV(self.number, missing, self._trimmed_blocks, self._kept_blocks)
        try:
            added = self._space.ask_for_blocks(request)
        except ColibriError:
            if not self.free_spares():
                raise
            added = self._space.ask_for_blocks(request)
        self._space.blocks.set_writable(added, True)
        self.table = np.append(self.table, added)

    def free_spares(self) -> bool:
        """Give back the slots that it took for drafts and snapshots. Return whether there were any."""
        return self._recurrent is not None and self._recurrent.free_spares(len(self.tokens))

    @property
    def max_draft(self) -> int | None:
        return MAX_RECURRENT_DRAFT if self._recurrent else None

    def reserve_draft(self, tokens: int) -> int:
        """Make room for one token and a draft of so many. Return how many of the draft there is room to take back."""
        self.reserve(1 + tokens)
        return self._recurrent.reserve_spares(tokens) if self._recurrent else tokens

    def plan_pass(self, tokens: int, drafted: int) -> Ints1D | None:
        """The slots of recurrent state for a pass over so many tokens, of which the last are a reserved draft."""
        if not self._recurrent:
            return None
        start = len(self.tokens)
        certain = start + tokens - drafted
        due = sorted(position for position in self.snapshots_due if start < position < certain)
        room = self._recurrent.reserve_spares(drafted + len(due)) - drafted
        return self._recurrent.plan(start, [*due[len(due) - room :], *range(certain, start + tokens + 1)])

    def extend(self, tokens: list[int]) -> None:
        """Call this when a pass has computed these tokens."""
        if self._recurrent:
            self._recurrent.advance()
        self._pass_start = len(self.tokens)
        self.tokens += tokens

    def accept(self, count: int) -> None:
        """After a pass over a draft, keep only the first `count` of its tokens."""
        assert not self._recurrent or self._pass_start + count in self._recurrent, "these tokens were no draft"
        del self.tokens[self._pass_start + count :]

    def commit(self, next_token: int | None = None) -> None:
        """Declare the state of all its tokens final, and hand full blocks and due snapshots to the prefix cache."""
        space = self._space
        self._final_tokens = 0  # if this is interrupted, we can't know where the blocks are
        full_blocks = (len(self.tokens) - space.lookahead) // KV_BLOCK
        while self._committed_blocks < full_blocks:
            first = self._committed_blocks
            last = min(full_blocks, first + _BLOCKS_PER_REQUEST)
            space.blocks.set_writable(self.table[first:last].tolist(), False)
            tokens = self.tokens[first * KV_BLOCK : last * KV_BLOCK + space.lookahead]
            keys = self.images.keys(tokens, first * KV_BLOCK)
            self.table[first:last] = space.ask_for_blocks(protocol.CommitKV(self.number, packed(keys)))
            self._committed_blocks = last
        self._following = [] if next_token is None else [next_token]
        for position in sorted(each for each in self.snapshots_due if each <= len(self.tokens)):
            self.snapshots_due.remove(position)
            self._take_snapshot(position, len(self.tokens), is_needed_again=position == len(self.tokens))
        self._final_tokens = len(self.tokens)

    def _take_snapshot(self, position: int, final: int, is_needed_again: bool) -> None:
        """It is left out if there was no room to keep that state, or if the token that it depends on is unknown."""
        state = self._recurrent
        blocks = (position - 1) // KV_BLOCK
        length = position - blocks * KV_BLOCK + self._space.lookahead
        tokens = [*self.tokens[blocks * KV_BLOCK : final], *self._following][:length]
        if state and position in state and len(tokens) == length and blocks >= self._trimmed_blocks:
            state.last_block(position)[:] = self._space.blocks.at(self.table[blocks])
            state.take_snapshot(position, blocks, self.images.keys(tokens, blocks * KV_BLOCK), is_needed_again)
            self._latest_snapshot = position

    def close(self) -> None:
        space = self._space
        final = self._final_tokens
        self._final_tokens = 0
        if self._recurrent:
            if final > self._latest_snapshot and final >= MIN_SNAPSHOT_TOKENS:
                self._take_snapshot(final, final, is_needed_again=False)
            self._recurrent.close()
        elif final > self._committed_blocks * KV_BLOCK and self._committed_blocks >= self.passed_blocks(
            len(self.tokens)
        ):
            state = space.blocks.at(self.table[self._committed_blocks]).copy()
            space.tail = PartialBlock(self.images.keys(self.tokens[:final]), self._committed_blocks, state, self._salt)
        space.blocks.set_writable(self.table[self._committed_blocks :].tolist(), False)
        self.table = self.table[:0]
        space.close(self.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
