"""KV blocks in RAM: what they take of the budget, and which go when it is short."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from colibrid.kv.arena import KVArena
from colibrid.policy.prefixes import KVBlock, PrefixTree

# Idle blocks that are on disk too keep at most this much of the budget. Those that aren't keep it against experts.
IDLE_SHARE = 0.25


class _State(Enum):
    LIVE = auto()
    WRITING = auto()
    SAVED = auto()
    UNSAVED = auto()


class KVSlot(NamedTuple):
    arena: KVArena
    number: int


class KVMemory:
    def __init__(self, budget_bytes: int) -> None:
        self.prefixes = PrefixTree()
        self.slots: dict[KVBlock, KVSlot] = {}
        self.arenas: dict[bytes, KVArena] = {}  # by root
        self.used_bytes = 0
        self.live_by_user = Counter[int]()  # held blocks, and sequences' own slots, from when they are promised
        self._idle_limit = int(budget_bytes * IDLE_SHARE)
        self._states: dict[KVBlock, _State] = {}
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
        """What experts may take. A saved block costs one read at its next turn, and an expert one at many tokens."""
        return self._bytes[_State.SAVED] + max(0, self._bytes[_State.UNSAVED] - self._idle_limit)

    def take(self, arena: KVArena, count: int) -> list[int]:
        self.used_bytes += count * arena.slot_bytes
        return [arena.take() for _ in range(count)]

    def give_back(self, arena: KVArena, slot: int) -> None:
        arena.give_back(slot)
        self.used_bytes -= arena.slot_bytes
        self.close_if_unused(arena)

    def close_if_unused(self, arena: KVArena) -> None:
        if not arena.clients and not arena.used_slots:
            self.arenas.pop(arena.root).close()

    def _clear_state(self, block: KVBlock) -> None:
        if state := self._states.pop(block, None):
            del self._members[state][block]
            self._bytes[state] -= block.nbytes
            self.live_by_user[block.uid] -= block.nbytes * (state is _State.LIVE)

    def update_state(self, block: KVBlock) -> None:
        """After any change to a block. One that is idle counts as just used."""
        self._clear_state(block)
        if block not in self.slots:
            if not block.is_saved:
                self.prefixes.remove(block)
        elif block.leases or block.is_writing or block in self.prefixes:
            idle = _State.SAVED if block.is_saved else _State.UNSAVED
            self._states[block] = state = _State.LIVE if block.leases else _State.WRITING if block.is_writing else idle
            self._members[state][block] = None
            self._bytes[state] += block.nbytes
            self.live_by_user[block.uid] += block.nbytes * (state is _State.LIVE)
            while self._bytes[_State.SAVED] > self._idle_limit:
                self.evict_idle()
        else:
            self._drop(block)

    def _drop(self, block: KVBlock) -> None:
        self.give_back(*self.slots.pop(block))
        self.update_state(block)

    def evict_idle(self) -> bool:
        """Give up the idle block that is cheapest to get back. False if there is none."""
        if block := next(iter(self._members[_State.SAVED] or self._members[_State.UNSAVED]), None):
            self._drop(block)
        return block is not None

    def idle_blocks(self) -> list[KVBlock]:
        return [*self._members[_State.SAVED], *self._members[_State.UNSAVED]]

    def drop_idle(self, blocks: list[KVBlock]) -> None:
        for block in blocks:
            if self._states.get(block) in (_State.SAVED, _State.UNSAVED):
                self._drop(block)

    def audit(self) -> None:
        taken = sum(arena.used_slots * arena.slot_bytes for arena in self.arenas.values())
        assert self.used_bytes == taken, "KV memory is miscounted"
        assert self._states.keys() == self.slots.keys(), "a block in memory is in no list"
        assert all(each.is_saved or each in self.slots for each in self.prefixes.blocks.values()), "a block is nowhere"
