"""Sliding windows. A block holds every layer, but a layer with a window reads only the latest blocks.

So a block that all its sequences have passed is trimmed: the pages of those layers are freed. It is saved first, and
whole. A prefix can then be reused wherever the window before it is whole in memory or on disk.
"""

import asyncio
from functools import partial
from typing import NamedTuple

from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.kv.clients import KVClient, Sequence
from colibrid.kv.disk import KVDisk, warning_of
from colibrid.kv.memory import KVMemory
from colibrid.kv.slots import SlotAllocator
from colibrid.policy.prefixes import KVBlock


class WindowResult(NamedTuple):
    lost: int | None  # the number of the first block that can't be made whole
    warning: str | None


class Windows:
    def __init__(self, memory: KVMemory, disk: KVDisk, slots: SlotAllocator) -> None:
        self._memory = memory
        self._disk = disk
        self._slots = slots

    def lease(self, client: KVClient, sequence: Sequence, block: KVBlock) -> None:
        """Keep a block from being trimmed. Call this before the sequence leases the block itself."""
        if client.arena.windows.ranges and block not in sequence.in_window:
            sequence.in_window.add(block)
            block.window_leases += 1

    def release(self, sequence: Sequence, blocks: list[KVBlock]) -> None:
        for block in blocks:
            if block in sequence.in_window:
                sequence.in_window.remove(block)
                block.window_leases -= 1
                self._memory.update_state(block)

    def advance(self, client: KVClient, sequence: Sequence, passed: int, kept: range) -> None:
        """The sequence's windows have passed so many of its blocks. Those in `kept` stay whole for a later prompt."""
        self.release(sequence, [x for x in sequence.in_window if x.number < passed and x.number not in kept])
        for slot in reversed(sequence.tail[: max(0, passed - len(sequence.blocks))]):
            if not self._slots.trim(client.arena, slot):
                break  # and so are all before it

    async def restore(self, client: KVClient, request: protocol.RestoreWindow) -> protocol.Restored:
        sequence = client.sequence(request.sequence)
        if sequence.tail:
            raise ColibriError("a sequence that has a tail can't go back to a whole window")
        count = len(sequence.blocks)
        warning = None
        while count:
            lost, problem = await self.make_whole(client, sequence, count - client.arena.windows.blocks, count)
            warning = problem or warning
            if lost is None:
                break
            count = lost
        self.cut(sequence, count)
        return protocol.Restored(count * protocol.KV_BLOCK_TOKENS, warning)

    async def make_whole(self, client: KVClient, sequence: Sequence, first: int, stop: int) -> WindowResult:
        """Read again the windows of those of the sequence's blocks, from `first` to `stop`, that were trimmed."""
        window = sequence.blocks[max(0, first) : stop]
        warning = None
        for block in window:  # again, if a later window was tried first
            self.lease(client, sequence, block)
        while trimmed := [block for block in window if self._memory.slots[block].is_trimmed]:
            if lost := [block for block in trimmed if not block.is_saved]:
                return WindowResult(lost[0].number, warning)
            self.advance(client, sequence, window[0].number, range(0))  # which may make the room
            warning = await self._read_windows(client, trimmed) or warning
        return WindowResult(None, warning)

    def cut(self, sequence: Sequence, count: int) -> None:
        """Leave the sequence only its first `count` blocks."""
        while len(sequence.blocks) > count:
            block = sequence.blocks.pop()
            self._memory.change_leases(block, -1)
            self.release(sequence, [block])

    async def _read_windows(self, client: KVClient, blocks: list[KVBlock]) -> str | None:
        """Make trimmed blocks whole from their files. Returns a warning if any is lost."""
        arena = client.arena
        nbytes = len(blocks) * arena.window_bytes
        self._slots.require_room(client, nbytes, 0, "a window of KV state")

        async def read(block: KVBlock) -> str | None:
            view = partial(arena.view, self._memory.slots[block].number)
            return await self._disk.load_parts(block, view, arena.windows.ranges)

        async with self._slots.reserved(arena.uid, nbytes):
            problems = await asyncio.gather(*map(read, blocks))
        for block, problem in zip(blocks, problems, strict=True):
            if problem:
                self._disk.discard([block])
            else:
                self._memory.mark_whole(block)
        return warning_of(problems)
