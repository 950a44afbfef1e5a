"""The paged KV cache: blocks of a fixed size in the daemon's memory, each holding every layer for its positions.

A sequence starts with the blocks that the daemon's prefix cache has for its prompt. It writes only its last blocks, and
commits each one that fills: from then on that block is read-only, and any of this user's sequences may share it.
"""

import hashlib
import itertools
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import xxhash
from msgspec.structs import astuple

from colibri_kernels import ARITHMETIC_VERSION
from colibri_kernels.common.layout import KV_BLOCK, Bytes1D, Floats2D, ceil_div
from colibrid.common.errors import ColibriError
from colibrid.common.mapping import set_writable
from colibrid.common.sizes import format_flag, format_size, round_up
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)

assert KV_BLOCK == protocol.KV_BLOCK_TOKENS
_BLOCKS_PER_REQUEST = 2048


class _PartialBlock(NamedTuple):
    """The unfinished block that an answer ended in. The daemon shares only full blocks, so we keep this one."""

    tokens: list[int]  # from the first of the sequence
    number: int
    state: Bytes1D
    salt: bytes


class KVSpace:
    """This user's blocks of one model. `lock` is the one that guards the connection."""

    def __init__(
        self,
        connection: Connection,
        lock: threading.RLock,
        config: str,
        encoding: str,
        block_bytes: int,
        lookahead: int,
    ) -> None:
        self.connection = connection
        self.lock = lock
        self.lookahead = lookahead
        self.slot_bytes = round_up(block_bytes, mmap.PAGESIZE)
        self._numbers = itertools.count()
        self._open: dict[int, weakref.ref[Sequence]] = {}
        self.on_close: Callable[[int], None] = lambda _: None  # is given the number of each sequence that closes
        self.tail: _PartialBlock | None = None
        # A converted model's identity is that of its weights, and its config can be edited.
        digest = xxhash.xxh3_128_hexdigest(config.encode())
        fingerprint = f"arithmetic {ARITHMETIC_VERSION}, {protocol.KV_ENCODING}, {encoding}, {digest}"
        self._limit = connection.ask(protocol.OpenKV(fingerprint, self.slot_bytes, lookahead), protocol.KVLimit)
        descriptor = connection.receive_descriptor()
        try:
            self.memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        set_writable(self.memory.ctypes.data, len(self.memory), False)

    def require_room(self, tokens: int) -> None:
        """Refuse a sequence that would not fit even if it were the only one. This doesn't wait for the daemon."""
        blocks = ceil_div(tokens, KV_BLOCK)
        most, budget, share = astuple(self._limit)
        needed = blocks * self.slot_bytes
        if needed > most and not self._has_daemon_ended():  # the next daemon may have a larger budget
            enough = budget + int((needed - most) / share)
            raise ColibriError(
                f"the KV state of {blocks * KV_BLOCK} tokens needs {format_size(needed)}, "
                f"and the daemon's budget of {format_size(budget)} leaves {format_size(max(0, most))} for it. "
                f"Shorten the conversation, or restart the daemon with --ram {format_flag(enough)} or more"
            )

    def reserved_blocks(self) -> int:
        """Of all open sequences. A sequence reserves its whole prompt before it computes any."""
        sequences = [owner() for owner in list(self._open.values())]
        return sum(len(sequence.table) for sequence in sequences if sequence)

    def _has_daemon_ended(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False  # a forward pass is using the daemon
        try:
            return self.connection.has_ended
        finally:
            self.lock.release()

    def open(self, sequence: "Sequence") -> int:
        with self.lock:
            # Ctrl-C can drop a sequence before it is closed.
            abandoned = [number for number, owner in self._open.items() if not owner()]
            for number in abandoned:
                self.close(number)
            number = next(self._numbers)
            self._open[number] = weakref.ref(sequence)
            return number

    def close(self, number: int) -> None:
        with self.lock:
            self.connection.tell(protocol.CloseKV(number))
            self._open.pop(number, None)
            self.on_close(number)

    def addresses(self, request: protocol.StateRequest) -> list[int]:
        with self.lock:
            answer = self.connection.ask(request, protocol.Slots)
        if answer.warning:
            log.warning("Warning: %s", answer.warning)
        return [self.memory.ctypes.data + slot * self.slot_bytes for slot in answer.slots]

    def block_at(self, address: int) -> Bytes1D:
        return self.memory[address - self.memory.ctypes.data :][: self.slot_bytes]


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, "<u4").tobytes()


def common_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Sequence:
    """The tokens that have been computed, and their block table. It keeps its blocks until it is closed."""

    def __init__(self, space: KVSpace) -> None:
        self.tokens: list[int] = []
        self.table = np.zeros(0, np.int64)  # the block table: each block's address
        self.states: Floats2D | None = None  # of the latest chunk's tokens, if the model has an MTP head
        self._space = space
        self.number = space.open(self)
        self._committed_blocks = 0
        self._final_tokens = 0  # the length at the last `commit`
        self._salt = b""

    def resume(self, prompt: list[int], salt: str = "") -> int:
        """Reuse the longest cached prefix of the prompt, and return its length.

        The last token is never reused, since its logits are wanted. Only blocks that were computed with the same salt
        are found, and the blocks that this sequence commits are found only with that salt.
        """
        space = self._space
        found: list[int] = []
        self._salt = hashlib.sha256(salt.encode()).digest() if salt else b""
        for start in range(0, len(prompt), _BLOCKS_PER_REQUEST * KV_BLOCK):
            if len(found) * KV_BLOCK == start:
                part = prompt[start : start + _BLOCKS_PER_REQUEST * KV_BLOCK + 1]
                found += space.addresses(protocol.MatchKV(self.number, _packed(part), self._salt))
        self.table = np.array(found, np.int64)
        self._committed_blocks = len(found)
        self.tokens = prompt[: len(found) * KV_BLOCK]
        tail = space.tail
        if tail and tail.number == len(found) and tail.salt == self._salt:
            kept = min(common_length(tail.tokens, prompt) - space.lookahead, len(prompt) - 1)
            if kept > len(self.tokens):
                self.reserve(1)
                space.block_at(self.table[-1])[:] = tail.state
                self.tokens = prompt[:kept]
        return len(self.tokens)

    def reserve(self, tokens: int) -> None:
        """Make room for this many more tokens."""
        missing = ceil_div(len(self.tokens) + tokens, KV_BLOCK) - len(self.table)
        if missing > 0:
            added = self._space.addresses(protocol.GrowKV(self.number, missing))
            for address in added:
                set_writable(address, self._space.slot_bytes, True)
            self.table = np.append(self.table, added)

    def commit(self) -> None:
        """Declare the KV state of all its tokens final, and hand each full block to the prefix cache."""
        space = self._space
        self._final_tokens = 0  # if this is interrupted, we can't know where the blocks are
        full_blocks = (len(self.tokens) - space.lookahead) // KV_BLOCK
        while self._committed_blocks < full_blocks:
            first = self._committed_blocks
            last = min(full_blocks, first + _BLOCKS_PER_REQUEST)
            for address in self.table[first:last].tolist():
                set_writable(address, space.slot_bytes, False)
            tokens = self.tokens[first * KV_BLOCK : last * KV_BLOCK + space.lookahead]
            self.table[first:last] = space.addresses(protocol.CommitKV(self.number, _packed(tokens)))
            self._committed_blocks = last
        self._final_tokens = len(self.tokens)

    def close(self) -> None:
        space = self._space
        final = self._final_tokens
        self._final_tokens = 0
        if final > self._committed_blocks * KV_BLOCK:
            state = space.block_at(self.table[self._committed_blocks]).copy()
            space.tail = _PartialBlock(self.tokens[:final], self._committed_blocks, state, self._salt)
        for address in self.table[self._committed_blocks :].tolist():
            set_writable(address, space.slot_bytes, False)
        self.table = self.table[:0]
        space.close(self.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
