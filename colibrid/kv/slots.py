"""Giving sequences their private slots, within the budget and each user's share of it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from colibrid.cache.ram import RamTier
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size
from colibrid.ipc import protocol
from colibrid.kv.arena import KVArena, copy_ranges
from colibrid.kv.clients import KVClient
from colibrid.kv.memory import KVMemory, KVSlot
from colibrid.policy.prefixes import KVBlock

# Anyone but the daemon's owner may hold this much of the room for KV, so that nobody can shut the others out.
GUEST_SHARE = 0.5


def _share_of(client: KVClient) -> float:
    return 1 if client.is_owner else GUEST_SHARE


class SlotAllocator:
    def __init__(self, memory: KVMemory, ram: RamTier) -> None:
        self._memory = memory
        self._ram = ram

    def limit(self, client: KVClient) -> protocol.KVLimit:
        budget = self._ram.placement.budget_bytes
        weights = self._ram.placement.weight_bytes([self._ram.models[client.arena.identity].cache])
        return protocol.KVLimit(int((budget - weights) * _share_of(client)), budget, _share_of(client))

    def room_bytes(self, client: KVClient) -> int:
        whole = self._ram.kv_limit_bytes
        room = whole - self._memory.live_bytes
        if client.is_owner:
            return room
        return min(room, int(whole * GUEST_SHARE) - self._memory.live_by_user[client.arena.uid])

    def require_room(self, client: KVClient, nbytes: int, leased: int, what: str) -> None:
        """Refuse `nbytes` more for a sequence that has `leased` bytes, if they don't fit."""
        room = self.room_bytes(client)
        if nbytes > room:
            budget = self._ram.placement.budget_bytes
            enough = budget + int((nbytes - room) / _share_of(client))
            raise ColibriError(
                f"{what} needs {format_size(leased + nbytes)}, "
                f"and the daemon's budget of {format_size(budget)} leaves {format_size(max(0, leased + room))} for it. "
                f"Shorten the conversation, or restart the daemon with --ram {format_flag(enough)} or more"
            )

    async def _make_room(self, uid: int, nbytes: int, use: Callable[[], None]) -> None:
        """Count so many more bytes as live, and call `use` the moment that they are free."""

        def attempt() -> bool:
            has_room = self._ram.placement.make_room(nbytes)
            if has_room:
                use()
            return has_room

        self._memory.live_by_user[uid] += nbytes
        try:
            await self._ram.fetcher.wait_for_room(attempt)
        except ColibriError:
            self._memory.live_by_user[uid] -= nbytes
            raise

    async def take(self, arena: KVArena, count: int, owned: list[int], is_trimmed: bool = False) -> list[int]:
        """Make room for `count` slots, add them to `owned`, and return them."""
        nbytes = count * (arena.slot_bytes - arena.window_bytes if is_trimmed else arena.slot_bytes)
        first = len(owned)
        await self._make_room(arena.uid, nbytes, lambda: owned.extend(self._memory.take(arena, count, is_trimmed)))
        return owned[first:]

    @asynccontextmanager
    async def reserved(self, uid: int, nbytes: int) -> AsyncIterator[None]:
        """Room for pages that are being written, until their blocks can count them."""

        def count(change: int) -> None:
            self._memory.reserved_bytes += change
            self._memory.used_bytes += change

        await self._make_room(uid, nbytes, lambda: count(nbytes))
        try:
            yield
        finally:
            count(-nbytes)
            self._memory.live_by_user[uid] -= nbytes

    def give_back(self, arena: KVArena, slots: list[int]) -> None:
        for slot in slots:
            self._memory.live_by_user[arena.uid] -= arena.bytes_of(slot)
            self._memory.give_back(arena, slot)

    def trim(self, arena: KVArena, slot: int) -> bool:
        """False if it had nothing to free."""
        is_freed = self._memory.trim(KVSlot(arena, slot))
        if is_freed:
            self._memory.live_by_user[arena.uid] -= arena.window_bytes
        return is_freed

    def hand_to(self, block: KVBlock, slot: KVSlot) -> None:
        """Give a block the private slot that holds its state. If the block has a slot already, this one is freed."""
        if own := self._memory.slots.get(block):
            if own.is_trimmed and not slot.is_trimmed:
                copy_ranges(slot.arena.view(slot.number), own.arena.view(own.number), own.arena.windows.ranges)
                self._memory.mark_whole(block)
            self.give_back(slot.arena, [slot.number])
        else:
            self._memory.slots[block] = slot
            self._memory.live_by_user[block.uid] -= slot.nbytes
        self._memory.update_state(block)
