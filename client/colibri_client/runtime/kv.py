"""The client's view of the daemon's memory for sequence state: KV blocks, and slots of recurrent state."""

import itertools
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash
from msgspec.structs import astuple

from colibri_kernels import ARITHMETIC_VERSION
from colibri_kernels.common.layout import KV_BLOCK, Bytes1D, Ints1D, ceil_div
from colibrid.common.errors import ColibriError
from colibrid.common.mapping import set_writable
from colibrid.common.sizes import format_flag, format_size, round_up
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)

assert KV_BLOCK == protocol.KV_BLOCK_TOKENS

Response = TypeVar("Response", protocol.Slots, protocol.Restored, protocol.Done)


class StateShape(NamedTuple):
    """What a model keeps for a sequence."""

    encoding: str  # of keys and values
    block_bytes: int
    recurrent_bytes: int
    windows: protocol.Windows
    lookahead: int  # how many tokens past its end a block depends on


class KVRoom(NamedTuple):
    """How much state a daemon has room for, and what a sequence takes of it."""

    limit: protocol.KVLimit
    block_bytes: int
    state_bytes: int  # of a slot of recurrent state
    windows: protocol.Windows

    @property
    def max_bytes(self) -> int:
        """The most state that we could hold, with no other client and next to no cache of experts."""
        return self.limit.max_bytes

    @property
    def trimmed_block_bytes(self) -> int:
        """What a block takes once every sliding window has passed it."""
        return self.block_bytes - self.windows.freed_bytes(self.block_bytes)

    def sequence_bytes(self, tokens: int) -> int:
        """What a sequence of this length needs, if it shares nothing."""
        blocks = ceil_div(tokens, KV_BLOCK)
        whole = min(blocks, self.windows.whole_blocks)
        needed = whole * self.block_bytes + (blocks - whole) * self.trimmed_block_bytes
        return needed + protocol.STATE_SLOTS * self.state_bytes

    def refusal(self, tokens: int) -> str | None:
        """Why a sequence of this length would not fit, if it wouldn't."""
        most, budget, share = astuple(self.limit)
        needed = self.sequence_bytes(tokens)
        if needed <= most:
            return None
        enough = budget + int((needed - most) / share)
        return (
            f"the KV state of {round_up(tokens, KV_BLOCK)} tokens needs {format_size(needed)}, "
            f"and the daemon's budget of {format_size(budget)} leaves {format_size(max(0, most))} for it. "
            f"Shorten the conversation, or restart the daemon with --ram {format_flag(enough)} or more"
        )


class PartialBlock(NamedTuple):
    """The unfinished block that an answer ended in. The daemon shares only full blocks, so we keep this one."""

    keys: list[int]  # of the tokens from the first of the sequence
    number: int
    state: Bytes1D
    salt: bytes


class _HasBlocks(Protocol):
    table: Ints1D


def windows_of(windowed: list[range], longest: int) -> protocol.Windows:
    """From the bytes of a block that belong to layers with a window. Only whole pages can be freed."""
    pages = [(round_up(each.start, mmap.PAGESIZE), each.stop - each.stop % mmap.PAGESIZE) for each in windowed]
    ranges = tuple((start, stop) for start, stop in pages if start < stop)
    return protocol.Windows(ranges, ceil_div(longest - 1, KV_BLOCK)) if ranges else protocol.Windows()


def packed(tokens: list[int]) -> bytes:
    return np.array(tokens, "<u4").tobytes()


class SharedSlots:
    """One of the daemon's arenas, mapped. Only the slots that a sequence has to itself are ever writable."""

    def __init__(self, descriptor: int, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        try:
            self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        self._start: int = self._memory.ctypes.data
        set_writable(self._start, len(self._memory), False)

    def addresses(self, slots: list[int]) -> list[int]:
        return [self._start + slot * self.slot_bytes for slot in slots]

    def number(self, address: int) -> int:
        return (address - self._start) // self.slot_bytes

    def at(self, address: int) -> Bytes1D:
        return self._memory[address - self._start :][: self.slot_bytes]

    def set_writable(self, addresses: list[int], is_writable: bool) -> None:
        for address in addresses:
            set_writable(address, self.slot_bytes, is_writable)


class KVSpace:
    """This user's state for one model. `lock` is the one that guards the connection."""

    def __init__(self, connection: Connection, lock: threading.RLock, config: str, shape: StateShape) -> None:
        self.connection = connection
        self.lock = lock
        self.lookahead = shape.lookahead
        self.windows = shape.windows
        self._numbers = itertools.count()
        self._open: dict[int, weakref.ref[_HasBlocks]] = {}
        self.on_close: Callable[[int], None] = lambda _: None  # is given the number of each sequence that closes
        self.tail: PartialBlock | None = None
        # A converted model's identity is that of its weights, and its config can be edited.
        digest = xxhash.xxh3_128_hexdigest(config.encode())
        fingerprint = f"arithmetic {ARITHMETIC_VERSION}, {protocol.KV_ENCODING}, {shape.encoding}, {digest}"
        block_bytes = round_up(max(1, shape.block_bytes), mmap.PAGESIZE)
        # A snapshot ends with a copy of a block.
        state_bytes = round_up(shape.recurrent_bytes, mmap.PAGESIZE) + block_bytes if shape.recurrent_bytes else 0
        request = protocol.OpenKV(fingerprint, block_bytes, shape.lookahead, state_bytes, self.windows)
        self.room = KVRoom(connection.ask(request, protocol.KVLimit), block_bytes, state_bytes, self.windows)
        self.blocks = SharedSlots(connection.receive_descriptor(), block_bytes)
        self.states = SharedSlots(connection.receive_descriptor(), state_bytes) if state_bytes else None

    def require_room(self, tokens: int) -> None:
        """Refuse a sequence that would not fit even if it were the only one. This doesn't wait for the daemon."""
        problem = self.room.refusal(tokens)
        if problem and not self._has_daemon_ended():  # the next daemon may have a larger budget
            raise ColibriError(problem)

    def _tables(self) -> list[Ints1D]:
        sequences = [owner() for owner in list(self._open.values())]
        return [sequence.table for sequence in sequences if sequence]

    def reserved_blocks(self) -> int:
        """Of all open sequences. A sequence reserves its whole prompt before it computes any."""
        return sum(map(len, self._tables()))

    def shared_blocks(self) -> int:
        """How many of those take no memory, since another open sequence has the same block."""
        addresses = np.concatenate([np.zeros(0, np.int64), *self._tables()])
        return len(addresses) - len(np.unique(addresses))

    def _has_daemon_ended(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False  # a forward pass is using the daemon
        try:
            return self.connection.has_ended
        finally:
            self.lock.release()

    def open(self, sequence: _HasBlocks) -> int:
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

    def ask(self, request: protocol.StateRequest, kind: type[Response]) -> Response:
        with self.lock:
            response = self.connection.ask(request, kind)
        if warning := getattr(response, "warning", None):
            log.warning("Warning: %s", warning)
        return response

    def ask_for_blocks(self, request: protocol.StateRequest) -> list[int]:
        """Return their addresses."""
        return self.blocks.addresses(self.ask(request, protocol.Slots).slots)
