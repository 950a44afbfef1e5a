"""KV blocks in RAM: what they take of the budget, and which go when it is short."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from colibrid.kv.arena import KVArena
from colibrid.policy.prefixes import KVBlock, PrefixTree

# Idle blocks that are saved on disk may keep this share of the budget at most. Unsaved ones are safe from experts
# up to the same share.
IDLE_SHARE = 0.25


class _State(Enum):
    LIVE = auto()
    WRITING = auto()
    SAVED = auto()
    UNSAVED = auto()


def _state_of(block: KVBlock) -> _State:
    if block.leases:
        return _State.LIVE
    if block.is_writing:
        return _State.WRITING
    return _State.SAVED if block.is_saved else _State.UNSAVED


class KVSlot(NamedTuple):
    arena: KVArena
    number: int

    @property
    def is_trimmed(self) -> bool:
        return self.number in self.arena.trimmed

    @property
    def nbytes(self) -> int:
        return self.arena.bytes_of(self.number)


class KVMemory:
    def __init__(self, budget_bytes: int) -> None:
        self.prefixes = PrefixTree()
        self.slots: dict[KVBlock, KVSlot] = {}
        self.arenas: dict[bytes, KVArena] = {}  # by root
        self.used_bytes = 0
        self.reserved_bytes = 0  # those of them that no slot has yet
        self.live_by_user = Counter[int]()  # leased blocks and sequences' tails, including those being allocated
        self._idle_limit = int(budget_bytes * IDLE_SHARE)
        self._states: dict[KVBlock, _State] = {}
        self._counted: dict[KVBlock, int] = {}  # the bytes that each has in its state's total
        self._members: dict[_State, dict[KVBlock, None]] = {state: {} for state in _State}  # oldest first
        self._bytes = Counter[_State]()

    @property
    def live_bytes(self) -> int:
        return self.live_by_user.total()

    @property
    def idle_bytes(self) -> int:
        return self._bytes[_State.SAVED] + self._bytes[_State.UNSAVED]

    @property
    def spare_bytes(self) -> int:
        """The idle bytes that experts may take. A saved block is read once a turn, and an expert far more often."""
        return self._bytes[_State.SAVED] + max(0, self._bytes[_State.UNSAVED] - self._idle_limit)

    @property
    def is_trim_pending(self) -> bool:
        """Whether a block in use will be trimmed once it has been saved."""
        waiting = (block for block in self._members[_State.LIVE] if block.is_queued and not block.window_leases)
        return any(self.slots[block].arena.window_bytes for block in waiting)

    def take(self, arena: KVArena, count: int, is_trimmed: bool = False) -> list[int]:
        slots = [arena.take() for _ in range(count)]
        if is_trimmed:
            arena.trimmed.update(slots)
        self.used_bytes += sum(map(arena.bytes_of, slots))
        return slots

    def give_back(self, arena: KVArena, slot: int) -> None:
        self.used_bytes -= arena.bytes_of(slot)
        arena.give_back(slot)
        self.close_if_unused(arena)

    def trim(self, slot: KVSlot) -> bool:
        """Free the pages of the layers that have windows. False if it has none."""
        if slot.is_trimmed or not slot.arena.window_bytes:
            return False
        slot.arena.trim(slot.number)
        self.used_bytes -= slot.arena.window_bytes
        return True

    def mark_whole(self, block: KVBlock) -> None:
        """Call this once those pages have been written again."""
        slot = self.slots[block]
        if slot.is_trimmed:
            slot.arena.trimmed.remove(slot.number)
            self.used_bytes += slot.arena.window_bytes
            self.update_state(block)

    def close_if_unused(self, arena: KVArena) -> None:
        if not arena.clients and not arena.used_slots:
            self.arenas.pop(arena.root).close()

    def _clear_state(self, block: KVBlock) -> None:
        if state := self._states.pop(block, None):
            del self._members[state][block]
            nbytes = self._counted.pop(block)
            self._bytes[state] -= nbytes
            if state is _State.LIVE:
                self.live_by_user[block.uid] -= nbytes

    def update_state(self, block: KVBlock) -> None:
        """Call this after any change to a block. An idle one then counts as just used."""
        self._clear_state(block)
        if block not in self.slots:
            if not block.is_saved:
                self.prefixes.remove(block)
        elif block.leases or block.is_writing or block in self.prefixes:
            if block.leases and not (block.window_leases or block.is_queued or block.is_writing):
                self.trim(self.slots[block])
            state = _state_of(block)
            nbytes = self._counted[block] = self.slots[block].nbytes
            self._states[block] = state
            self._members[state][block] = None
            self._bytes[state] += nbytes
            if state is _State.LIVE:
                self.live_by_user[block.uid] += nbytes
            while self._bytes[_State.SAVED] > self._idle_limit:
                self.evict_idle()
        else:
            self._drop(block)

    def change_leases(self, block: KVBlock, change: int) -> None:
        block.leases += change
        self.update_state(block)

    def _drop(self, block: KVBlock) -> None:
        self.give_back(*self.slots.pop(block))
        self.update_state(block)

    def evict_idle(self) -> bool:
        """Evict the idle block that is cheapest to get back. False if there is none."""
        candidates = self._members[_State.SAVED] or self._members[_State.UNSAVED]
        if not candidates:
            return False
        self._drop(next(iter(candidates)))
        return True

    def idle_blocks(self) -> list[KVBlock]:
        return [*self._members[_State.SAVED], *self._members[_State.UNSAVED]]

    def drop_idle(self, blocks: list[KVBlock]) -> None:
        for block in blocks:
            if self._states.get(block) in (_State.SAVED, _State.UNSAVED):
                self._drop(block)

    def audit(self) -> None:
        taken = sum(arena.used_bytes for arena in self.arenas.values())
        assert self.used_bytes == taken + self.reserved_bytes, "KV memory is miscounted"
        assert self._states.keys() == self.slots.keys(), "a block in memory is in no list"
        assert all(each.is_saved or each in self.slots for each in self.prefixes.blocks.values()), "a block is nowhere"
