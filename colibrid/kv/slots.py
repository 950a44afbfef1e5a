"""Giving sequences their private slots, within the budget and each user's share of it."""

from colibrid.cache.ram import RamTier
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size
from colibrid.ipc import protocol
from colibrid.kv.arena import KVArena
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

    async def take(self, arena: KVArena, count: int, owned: list[int]) -> list[int]:
        """Make room for `count` slots, add them to `owned`, and return them."""
        nbytes = count * arena.slot_bytes
        first = len(owned)

        def attempt() -> bool:
            has_room = self._ram.placement.make_room(nbytes)
            if has_room:
                owned.extend(self._memory.take(arena, count))
            return has_room

        self._memory.live_by_user[arena.uid] += nbytes
        try:
            await self._ram.fetcher.wait_for_room(attempt)
        except ColibriError:
            self._memory.live_by_user[arena.uid] -= nbytes
            raise
        return owned[first:]

    def give_back(self, arena: KVArena, slots: list[int]) -> None:
        for slot in slots:
            self._memory.give_back(arena, slot)
        self._memory.live_by_user[arena.uid] -= len(slots) * arena.slot_bytes

    def hand_to(self, block: KVBlock, slot: KVSlot) -> None:
        """Give a block the private slot that holds its state. If the block has a slot already, this one is freed."""
        if block in self._memory.slots:
            self.give_back(slot.arena, [slot.number])
        else:
            self._memory.slots[block] = slot
            self._memory.live_by_user[block.uid] -= block.nbytes
        self._memory.update_state(block)
