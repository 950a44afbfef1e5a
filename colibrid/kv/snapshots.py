"""Recurrent state, which can't be cut at any token as blocks can. So a prefix is reused only where it has a snapshot.

A snapshot is a leaf of the prefix tree, and is saved as a block is. It holds the recurrent state after some token, and
a copy of the KV block that this token lies in. Sequences never share one: each restores a copy. In a model
that has sliding windows too, it is of use only where the window before it is whole.
"""

import asyncio
import time
from functools import partial

from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.protocol import KV_BLOCK_TOKENS
from colibrid.kv.arena import KVArena
from colibrid.kv.clients import KVClient, Sequence
from colibrid.kv.disk import KVDisk, warning_of
from colibrid.kv.memory import KVMemory, KVSlot
from colibrid.kv.slots import SlotAllocator
from colibrid.kv.windows import Windows
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock, snapshot_key
from colibrid.policy.snapshots import note_use

MAX_STATE_SLOTS = 64  # for one sequence
_HEADROOM_SLOTS = protocol.STATE_SLOTS + 1  # for another conversation, with some blocks


def _arena_of(client: KVClient) -> KVArena:
    if client.state_arena is None:
        raise ColibriError("this connection has opened no recurrent state")
    return client.state_arena


def _require_own(sequence: Sequence, slots: list[int]) -> None:
    if len(set(slots) & set(sequence.state_slots)) != len(slots):
        raise ColibriError("that is not a slot of this sequence's recurrent state")


class Snapshots:
    def __init__(self, memory: KVMemory, disk: KVDisk, slots: SlotAllocator, windows: Windows) -> None:
        self._prefixes = memory.prefixes
        self._memory = memory
        self._disk = disk
        self._slots = slots
        self._windows = windows

    async def allocate(self, client: KVClient, request: protocol.AllocateState) -> protocol.Slots:
        arena = _arena_of(client)
        sequence = client.sequence(request.sequence)
        if len(sequence.state_slots) + request.slots > MAX_STATE_SLOTS:
            raise ColibriError(f"a sequence may have {MAX_STATE_SLOTS} slots of recurrent state")
        leased = len(sequence.state_slots) * arena.slot_bytes
        needed = request.slots + (_HEADROOM_SLOTS if request.are_spare else 0)
        self._slots.require_room(client, needed * arena.slot_bytes, leased, "a conversation's recurrent state")
        slots = await self._slots.take(arena, request.slots, sequence.state_slots)
        await asyncio.to_thread(arena.fill, slots)
        return protocol.Slots(slots)

    def free(self, client: KVClient, request: protocol.FreeState) -> None:
        sequence = client.sequence(request.sequence)
        _require_own(sequence, request.slots)
        self._slots.give_back(_arena_of(client), request.slots)
        sequence.state_slots = [slot for slot in sequence.state_slots if slot not in request.slots]

    def take(self, client: KVClient, request: protocol.TakeSnapshot) -> None:
        arena = _arena_of(client)
        sequence = client.sequence(request.sequence)
        _require_own(sequence, [request.slot])
        length, rest = divmod(len(request.tokens) - client.lookahead * TOKEN_BYTES, TOKEN_BYTES)
        if rest or not 0 < length <= KV_BLOCK_TOKENS or request.blocks > len(sequence.blocks):
            raise ColibriError("these tokens don't follow one of the sequence's blocks")
        parent = client.key_after(sequence, request.blocks)
        key = snapshot_key(parent, request.tokens)
        snapshot = self._prefixes.blocks.get(key)
        if not snapshot:
            position = request.blocks * KV_BLOCK_TOKENS + length
            snapshot = arena.new_block(key, parent, request.blocks, request.tokens, snapshot_at=position)
            if not request.blocks or sequence.blocks[request.blocks - 1] in self._prefixes:  # or it was deleted
                self._prefixes.add(snapshot)
        sequence.state_slots.remove(request.slot)
        self._slots.hand_to(snapshot, KVSlot(arena, request.slot))
        if snapshot in self._memory.slots:  # or there was no room for it among the idle ones
            self._disk.offer(snapshot)

    def _on_path(self, client: KVClient, sequence: Sequence, following: bytes) -> list[KVBlock]:
        """The snapshots along the sequence's blocks and the tokens that follow them, in order."""
        found = []
        for blocks, tokens in enumerate([*(block.tokens for block in sequence.blocks), following]):
            found += self._prefixes.snapshots_along(client.key_after(sequence, blocks), tokens)
        return found

    async def restore(self, client: KVClient, request: protocol.RestoreSnapshot) -> protocol.Restored:
        arena = _arena_of(client)
        sequence = client.sequence(request.sequence)
        _require_own(sequence, [request.slot])
        if sequence.tail:
            raise ColibriError("a sequence that has a tail can't go back to a snapshot")
        if len(request.tokens) > (KV_BLOCK_TOKENS + client.lookahead) * TOKEN_BYTES:
            raise ColibriError("these tokens don't follow the sequence's blocks within one block")
        position = kept_blocks = 0
        warning = None
        for snapshot in reversed(self._on_path(client, sequence, request.tokens)):
            first = snapshot.snapshot_at // KV_BLOCK_TOKENS - client.arena.windows.blocks
            lost, problem = await self._windows.make_whole(client, sequence, first, snapshot.number)
            warning = problem or warning
            if lost is not None or snapshot not in self._prefixes:  # or it was evicted during a read
                continue
            problem = await self._copy(snapshot, KVSlot(arena, request.slot))
            if not problem:
                position, kept_blocks = snapshot.snapshot_at, snapshot.number
                break
            warning = warning_of([problem])
            self._disk.discard([snapshot])
            await asyncio.to_thread(arena.clear, request.slot)
        self._windows.cut(sequence, kept_blocks)
        return protocol.Restored(position, warning)

    async def _copy(self, snapshot: KVBlock, target: KVSlot) -> str | None:
        """Returns what went wrong, or None."""
        self._memory.change_leases(snapshot, +1)
        try:
            if source := self._memory.slots.get(snapshot):
                await asyncio.to_thread(target.arena.copy, source.number, target.number)
                return None
            return await self._disk.load(snapshot, partial(target.arena.view, target.number))
        finally:
            self._memory.change_leases(snapshot, -1)

    def touch(self, client: KVClient, sequence: Sequence) -> None:
        """Mark the snapshots of a sequence as just used. Its blocks come next, so that none is evicted before these."""
        if client.state_arena:
            snapshots = self._on_path(client, sequence, following=b"")
            snapshots += self._prefixes.snapshots(client.last_key(sequence))
            note_use(snapshots, time.time())
            self._disk.touch_snapshots(snapshots)
