"""The block tables of clients' sequences: shared blocks from the prefix cache, then a tail of private slots."""

import asyncio
import logging
import time
from functools import partial

from colibrid.cache.ram import RamTier
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.ipc import protocol
from colibrid.ipc.protocol import KV_BLOCK_TOKENS
from colibrid.kv.arena import KVArena
from colibrid.kv.clients import BLOCK_TOKEN_BYTES, KVClient, Sequence
from colibrid.kv.disk import KVDisk, warning_of
from colibrid.kv.memory import KVMemory, KVSlot
from colibrid.kv.slots import SlotAllocator
from colibrid.kv.snapshots import Snapshots
from colibrid.kv.windows import Windows
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock, child_key

log = logging.getLogger(__name__)

MAX_ARENAS = 16  # for one user, since each takes a file descriptor


class Sequences:
    """A client's requests must come one at a time."""

    def __init__(self, memory: KVMemory, disk: KVDisk, ram: RamTier) -> None:
        self._prefixes = memory.prefixes
        self._memory = memory
        self._disk = disk
        self._ram = ram
        self._clients: list[KVClient] = []
        self.slots = SlotAllocator(memory, ram)
        self.windows = Windows(memory, disk, self.slots)
        self.snapshots = Snapshots(memory, disk, self.slots, self.windows)
        disk.on_written = ram.fetcher.serve

    def join(self, uid: int, pid: int, is_owner: bool, identity: str, request: protocol.OpenKV) -> KVClient:
        scope = repr((uid, identity, request.fingerprint, request.block_bytes, request.lookahead))
        if request.state_bytes:
            scope += f", state of {request.state_bytes}"
        root = child_key(b"", scope.encode())
        if root not in self._memory.arenas:
            self._limit_arenas(uid)
        elif self._memory.arenas[root].windows != request.windows:
            raise ColibriError("another client gave this model's blocks other windows")

        def open_arena(key: bytes, nbytes: int, windows: protocol.Windows) -> KVArena:
            if key not in self._memory.arenas:
                slot_bytes = round_up(nbytes, protocol.PAGE_BYTES)
                budget = self._ram.placement.budget_bytes
                self._memory.arenas[key] = KVArena(key, uid, identity, slot_bytes, budget, windows)
            self._memory.arenas[key].clients += 1
            return self._memory.arenas[key]

        arena = open_arena(root, request.block_bytes, request.windows)
        state_arena = None
        if request.state_bytes:
            state_arena = open_arena(child_key(root, b"state"), request.state_bytes, protocol.Windows())
        client = KVClient(arena, state_arena, pid, is_owner, request.lookahead)
        self._clients.append(client)
        return client

    def _limit_arenas(self, uid: int) -> None:
        def is_full() -> bool:
            return sum(arena.uid == uid for arena in self._memory.arenas.values()) >= MAX_ARENAS

        if is_full():
            self._memory.drop_idle([block for block in self._memory.idle_blocks() if block.uid == uid])
        if is_full():
            raise ColibriError(f"one user may use {MAX_ARENAS} models at a time. A recurrent one counts twice")

    def leave(self, client: KVClient) -> None:
        for number in list(client.sequences):
            self.close(client, number)
        self._clients.remove(client)
        for arena in client.arenas:
            arena.clients -= 1
            self._memory.close_if_unused(arena)

    def leave_all(self) -> None:
        """When the daemon stops, mark every open sequence as just used. Their memory stays as it is."""
        for client in self._clients:
            for sequence in client.sequences.values():
                self._touch(client, sequence)

    def _response(self, client: KVClient, slots: list[int], warning: str | None = None) -> protocol.Slots:
        if not warning and client.reported_problem != self._disk.problem:
            warning = client.reported_problem = self._disk.problem
        return protocol.Slots(slots, warning)

    def _leased_bytes(self, client: KVClient, sequence: Sequence) -> int:
        nbytes = sum(self._memory.slots[block].nbytes for block in sequence.blocks)
        nbytes += sum(map(client.arena.bytes_of, sequence.tail))
        return nbytes + (len(sequence.state_slots) * client.state_arena.slot_bytes if client.state_arena else 0)

    async def grow(self, client: KVClient, request: protocol.GrowKV) -> protocol.Slots:
        sequence = client.sequence(request.sequence)
        nbytes = request.blocks * client.arena.slot_bytes
        self.windows.advance(client, sequence, request.passed, range(*request.kept))
        await self._disk.wait_while(lambda: nbytes > self.slots.room_bytes(client) and self._memory.is_trim_pending)
        if nbytes > self.slots.room_bytes(client):
            tokens = (len(sequence.blocks) + len(sequence.tail) + request.blocks) * KV_BLOCK_TOKENS
            self.slots.require_room(
                client, nbytes, self._leased_bytes(client, sequence), f"the KV state of {tokens} tokens"
            )
        slots = await self.slots.take(client.arena, request.blocks, sequence.tail)
        await asyncio.to_thread(client.arena.fill, slots)
        return self._response(client, slots)

    async def match(self, client: KVClient, request: protocol.MatchKV) -> protocol.Slots:
        sequence = client.sequence(request.sequence)
        room = self.slots.room_bytes(client)
        found: list[KVBlock] = []
        if sequence.tail:
            raise ColibriError("a sequence that has a tail can't take on more of a prefix")
        sequence.salt = request.salt
        most = (len(request.tokens) - TOKEN_BYTES) // BLOCK_TOKEN_BYTES
        for key, _, _ in client.keys(sequence, request.tokens, most):
            block = self._prefixes.blocks.get(key)
            if not block:
                break
            if block not in self._memory.slots:
                room -= block.nbytes - client.arena.window_bytes
            elif not block.leases:  # A block in use is counted already.
                room -= self._memory.slots[block].nbytes
            if room < 0:
                break
            found.append(block)
        for block in found:
            self.windows.lease(client, sequence, block)
            self._memory.change_leases(block, +1)
        try:
            warning = await self._load(client, [block for block in found if block not in self._memory.slots])
        finally:
            usable = next((index for index, block in enumerate(found) if block not in self._memory.slots), len(found))
            sequence.blocks += found[:usable]
            for block in reversed(found[usable:]):
                self._memory.change_leases(block, -1)
            self.windows.release(sequence, found[usable:])
        self._log_difference(client, sequence, request.tokens[usable * BLOCK_TOKEN_BYTES :])
        return self._response(client, [self._memory.slots[block].number for block in found[:usable]], warning)

    def _log_difference(self, client: KVClient, sequence: Sequence, rest: bytes) -> None:
        parent = client.last_key(sequence)
        reused = len(sequence.blocks)
        matched = self._prefixes.matching_tokens(parent, rest)
        if matched is not None and matched < min(len(rest) // TOKEN_BYTES, KV_BLOCK_TOKENS + client.lookahead):
            start = reused * KV_BLOCK_TOKENS
            log.info(
                "process %d reuses %d tokens: its prompt first differs at token %d", client.pid, start, start + matched
            )

    async def _load(self, client: KVClient, blocks: list[KVBlock]) -> str | None:
        """Read these blocks from disk, trimmed if they have windows. Returns one warning if any are lost."""
        if not blocks:
            return None
        arena = client.arena
        slots = await self.slots.take(arena, len(blocks), [], is_trimmed=bool(arena.window_bytes))

        async def load(block: KVBlock, slot: int) -> str | None:
            view = partial(arena.view, slot)
            if arena.window_bytes:
                return await self._disk.load_parts(block, view, arena.windows.other_ranges(arena.slot_bytes))
            return await self._disk.load(block, view)

        problems = await asyncio.gather(*map(load, blocks, slots))
        for block, slot, problem in zip(blocks, slots, problems, strict=True):
            if problem:
                self.slots.give_back(client.arena, [slot])
                self._disk.discard([block])
            else:
                self.slots.hand_to(block, KVSlot(client.arena, slot))
        return warning_of(problems)

    def commit(self, client: KVClient, request: protocol.CommitKV) -> protocol.Slots:
        sequence = client.sequence(request.sequence)
        arena = client.arena
        count, rest = divmod(len(request.tokens) - client.lookahead * TOKEN_BYTES, BLOCK_TOKEN_BYTES)
        if rest or not 0 < count <= len(sequence.tail):
            raise ColibriError("these tokens don't fill blocks of the sequence's tail")
        for key, parent, tokens in client.keys(sequence, request.tokens, count):
            block = self._prefixes.blocks.get(key)
            if not block:
                block = arena.new_block(key, parent, len(sequence.blocks), tokens)
                if not sequence.blocks or sequence.blocks[-1] in self._prefixes:  # or the prefix was deleted
                    self._prefixes.add(block)
            self.windows.lease(client, sequence, block)
            block.leases += 1
            self.slots.hand_to(block, KVSlot(arena, sequence.tail.pop(0)))
            sequence.blocks.append(block)
            self._disk.offer(block)
        return self._response(client, [self._memory.slots[block].number for block in sequence.blocks[-count:]])

    def _touch(self, client: KVClient, sequence: Sequence) -> None:
        self.snapshots.touch(client, sequence)
        now = time.time()
        for block in sequence.blocks:
            block.used_at = now
            self._disk.offer(block)  # again, if the drive or the quota was full
        self._disk.touch(sequence.blocks)

    def close(self, client: KVClient, number: int) -> None:
        if sequence := client.sequences.pop(number, None):
            self.slots.give_back(client.arena, sequence.tail)
            if client.state_arena:
                self.slots.give_back(client.state_arena, sequence.state_slots)
            self._touch(client, sequence)
            for block in reversed(sequence.blocks):
                self._memory.change_leases(block, -1)
                self.windows.release(sequence, [block])  # second, so that an idle block stays whole for the next turn
            self._ram.fetcher.serve()

    def audit(self) -> None:
        self._memory.audit()
        if not self._clients:
            assert not self._memory.live_bytes, "KV state is leased, but there is no client"
