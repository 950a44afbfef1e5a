"""Clients' sequences: each is the shared blocks of its prefix, and then a tail of slots that are its own to write."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from colibrid.cache.ram import RamTier
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_flag, format_size, round_up
from colibrid.ipc import protocol
from colibrid.ipc.protocol import KV_BLOCK_TOKENS
from colibrid.kv.arena import KVArena
from colibrid.kv.disk import KVDisk
from colibrid.kv.memory import KVMemory, KVSlot
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock, child_key

log = logging.getLogger(__name__)

MAX_SEQUENCES = 1024  # of one client
MAX_ARENAS = 16  # of one user: each is a descriptor
# Anyone but the daemon's owner may hold this much of the room for KV, so that nobody can shut the others out.
GUEST_SHARE = 0.5
_BLOCK_BYTES = KV_BLOCK_TOKENS * TOKEN_BYTES


@dataclass
class Sequence:
    blocks: list[KVBlock] = field(default_factory=list)
    tail: list[int] = field(default_factory=list)
    salt: bytes = b""


@dataclass(eq=False)
class KVClient:
    arena: KVArena
    pid: int
    is_owner: bool
    lookahead: int
    sequences: dict[int, Sequence] = field(default_factory=dict)
    reported_problem: str | None = None  # the problem with saving that it has heard of

    def sequence(self, number: int) -> Sequence:
        if number not in self.sequences and len(self.sequences) >= MAX_SEQUENCES:
            raise ColibriError(f"a client may have {MAX_SEQUENCES} sequences at a time")
        return self.sequences.setdefault(number, Sequence())

    def last_key(self, sequence: Sequence) -> bytes:
        """The parent of the sequence's next block. Each salt has a tree of prefixes to itself."""
        if sequence.blocks:
            return sequence.blocks[-1].key
        # The text keeps a salt from ever hashing as a block's tokens do: its length is no multiple of a token's.
        return child_key(self.arena.root, b"salt " + sequence.salt.hex().encode()) if sequence.salt else self.arena.root

    def keys(self, sequence: Sequence, tokens: bytes, count: int) -> Iterator[tuple[bytes, bytes, bytes]]:
        """For each of the sequence's next blocks: its key, its parent's, and the tokens that it depends on."""
        parent = self.last_key(sequence)
        for start in range(0, count * _BLOCK_BYTES, _BLOCK_BYTES):
            own = tokens[start : start + _BLOCK_BYTES + self.lookahead * TOKEN_BYTES]
            yield (key := child_key(parent, own)), parent, own
            parent = key


class Sequences:
    """A client's requests must come one at a time."""

    def __init__(self, memory: KVMemory, disk: KVDisk, ram: RamTier) -> None:
        self._prefixes, self._memory, self._disk, self._ram = memory.prefixes, memory, disk, ram
        self._clients: list[KVClient] = []
        disk.on_written = ram.fetcher.serve

    def join(self, uid: int, pid: int, is_owner: bool, identity: str, request: protocol.OpenKV) -> KVClient:
        root = child_key(
            b"", repr((uid, identity, request.fingerprint, request.block_bytes, request.lookahead)).encode()
        )
        if root not in self._memory.arenas:
            self._limit_arenas(uid)
            slot_bytes = round_up(request.block_bytes, protocol.PAGE_BYTES)
            self._memory.arenas[root] = KVArena(root, uid, identity, slot_bytes, self._ram.placement.budget_bytes)
        self._clients.append(client := KVClient(self._memory.arenas[root], pid, is_owner, request.lookahead))
        client.arena.clients += 1
        return client

    def _limit_arenas(self, uid: int) -> None:
        def is_full() -> bool:
            return sum(arena.uid == uid for arena in self._memory.arenas.values()) >= MAX_ARENAS

        if is_full():
            self._memory.drop_idle([block for block in self._memory.idle_blocks() if block.uid == uid])
        if is_full():
            raise ColibriError(f"one user may use {MAX_ARENAS} models at a time")

    def leave(self, client: KVClient) -> None:
        for number in list(client.sequences):
            self.close(client, number)
        self._clients.remove(client)
        client.arena.clients -= 1
        self._memory.close_if_unused(client.arena)

    def leave_all(self) -> None:
        """For a daemon that is stopping: their prefixes count as just used. Their memory stays as it is."""
        for client in self._clients:
            for sequence in client.sequences.values():
                self._touch(sequence)

    def limit(self, client: KVClient) -> protocol.KVLimit:
        budget, share = self._ram.placement.budget_bytes, 1 if client.is_owner else GUEST_SHARE
        weights = self._ram.placement.weight_bytes([self._ram.models[client.arena.identity].cache])
        return protocol.KVLimit(int((budget - weights) * share), budget, share)

    def _room_bytes(self, client: KVClient) -> int:
        whole = self._ram.kv_limit_bytes
        room = whole - self._memory.live_bytes
        return (
            room
            if client.is_owner
            else min(room, int(whole * GUEST_SHARE) - self._memory.live_by_user[client.arena.uid])
        )

    async def _extend_tail(self, client: KVClient, sequence: Sequence, count: int) -> list[int]:
        """Room is made before anything is allocated."""
        arena, nbytes, first = client.arena, count * client.arena.slot_bytes, len(sequence.tail)

        def attempt() -> bool:
            if has_room := self._ram.placement.make_room(nbytes):
                sequence.tail += self._memory.take(arena, count)
            return has_room

        self._memory.live_by_user[arena.uid] += nbytes
        try:
            await self._ram.fetcher.wait_for_room(attempt)
        except ColibriError:
            self._memory.live_by_user[arena.uid] -= nbytes
            raise
        return sequence.tail[first:]

    def _shorten_tail(self, client: KVClient, slots: list[int]) -> None:
        for slot in slots:
            self._memory.give_back(client.arena, slot)
        self._memory.live_by_user[client.arena.uid] -= len(slots) * client.arena.slot_bytes

    def _adopt_slot(self, client: KVClient, block: KVBlock, slot: int) -> None:
        """A slot of a tail holds this block's state. It becomes the block's own, unless another already has."""
        if block in self._memory.slots:
            self._shorten_tail(client, [slot])
        else:
            self._memory.slots[block] = KVSlot(client.arena, slot)
            self._memory.live_by_user[block.uid] -= block.nbytes
        self._memory.update_state(block)

    def _change_leases(self, block: KVBlock, change: int) -> None:
        block.leases += change
        self._memory.update_state(block)

    def _response(self, client: KVClient, slots: list[int], warning: str | None = None) -> protocol.Slots:
        if not warning and client.reported_problem != self._disk.problem:
            warning = client.reported_problem = self._disk.problem
        return protocol.Slots(slots, warning)

    async def grow(self, client: KVClient, request: protocol.GrowKV) -> protocol.Slots:
        sequence, nbytes = client.sequence(request.sequence), request.blocks * client.arena.slot_bytes
        if nbytes > (room := self._room_bytes(client)):
            had = len(sequence.blocks) + len(sequence.tail)
            leased, budget = had * client.arena.slot_bytes, self._ram.placement.budget_bytes
            tokens = (had + request.blocks) * KV_BLOCK_TOKENS
            enough = budget + int((nbytes - room) / (1 if client.is_owner else GUEST_SHARE))
            raise ColibriError(
                f"the KV state of {tokens} tokens needs {format_size(leased + nbytes)}, "
                f"and the daemon's budget of {format_size(budget)} leaves {format_size(max(0, leased + room))} for it. "
                f"Shorten the conversation, or restart the daemon with --ram {format_flag(enough)} or more"
            )
        slots = await self._extend_tail(client, sequence, request.blocks)
        await asyncio.to_thread(client.arena.fill, slots)
        return self._response(client, slots)

    async def match(self, client: KVClient, request: protocol.MatchKV) -> protocol.Slots:
        sequence, found, room = client.sequence(request.sequence), list[KVBlock](), self._room_bytes(client)
        if sequence.tail:
            raise ColibriError("a sequence that has a tail can't take on more of a prefix")
        sequence.salt = request.salt
        most = (len(request.tokens) - TOKEN_BYTES) // _BLOCK_BYTES
        for key, _, _ in client.keys(sequence, request.tokens, most):
            block = self._prefixes.blocks.get(key)
            if not block or (room := room - block.nbytes * (not block.leases or block not in self._memory.slots)) < 0:
                break
            found.append(block)
        for block in found:
            self._change_leases(block, +1)
        try:
            warning = await self._load(client, sequence, [block for block in found if block not in self._memory.slots])
        finally:
            usable = next((index for index, block in enumerate(found) if block not in self._memory.slots), len(found))
            sequence.blocks += found[:usable]
            for block in reversed(found[usable:]):
                self._change_leases(block, -1)
        self._log_difference(client, sequence, request.tokens[usable * _BLOCK_BYTES :])
        return self._response(client, [self._memory.slots[block].number for block in found[:usable]], warning)

    def _log_difference(self, client: KVClient, sequence: Sequence, rest: bytes) -> None:
        parent, reused = client.last_key(sequence), len(sequence.blocks)
        matched = self._prefixes.matching_tokens(parent, rest)
        if matched is not None and matched < min(len(rest) // TOKEN_BYTES, KV_BLOCK_TOKENS + client.lookahead):
            start = reused * KV_BLOCK_TOKENS
            log.info(
                "process %d reuses %d tokens: its prompt first differs at token %d", client.pid, start, start + matched
            )

    async def _load(self, client: KVClient, sequence: Sequence, blocks: list[KVBlock]) -> str | None:
        """Returns one warning, however many are lost."""
        if not blocks:
            return None
        await self._extend_tail(client, sequence, len(blocks))
        slots, sequence.tail = sequence.tail, []
        loads = (self._disk.load(x, partial(client.arena.view, slot)) for x, slot in zip(blocks, slots, strict=True))
        problems = await asyncio.gather(*loads)
        for block, slot, problem in zip(blocks, slots, problems, strict=True):
            if problem:
                self._shorten_tail(client, [slot])
                self._disk.discard([block])
            else:
                self._adopt_slot(client, block, slot)
        if problem := next(filter(None, problems), None):
            log.warning(warning := f"saved KV state is lost, and will be computed again: {problem}")
            return warning
        return None

    def commit(self, client: KVClient, request: protocol.CommitKV) -> protocol.Slots:
        sequence, arena = client.sequence(request.sequence), client.arena
        count, rest = divmod(len(request.tokens) - client.lookahead * TOKEN_BYTES, _BLOCK_BYTES)
        if rest or not 0 < count <= len(sequence.tail):
            raise ColibriError("these tokens don't fill blocks of the sequence's tail")
        for key, parent, tokens in client.keys(sequence, request.tokens, count):
            block = self._prefixes.blocks.get(key)
            if not block:
                facts = (arena.uid, arena.identity, len(sequence.blocks), tokens, arena.slot_bytes, time.time())
                block = KVBlock(key, parent, *facts)
                if not sequence.blocks or sequence.blocks[-1] in self._prefixes:  # else it has been cleared
                    self._prefixes.add(block)
            block.leases += 1
            self._adopt_slot(client, block, sequence.tail.pop(0))
            sequence.blocks.append(block)
            self._disk.offer(block)
        return self._response(client, [self._memory.slots[block].number for block in sequence.blocks[-count:]])

    def _touch(self, sequence: Sequence) -> None:
        now = time.time()
        for block in sequence.blocks:
            block.used_at = now
            self._disk.offer(block)  # again, if the drive or the quota was full
        self._disk.touch(sequence.blocks)

    def close(self, client: KVClient, number: int) -> None:
        if sequence := client.sequences.pop(number, None):
            self._shorten_tail(client, sequence.tail)
            self._touch(sequence)
            for block in reversed(sequence.blocks):
                self._change_leases(block, -1)
            self._ram.fetcher.serve()

    def audit(self) -> None:
        self._memory.audit()
        if not self._clients:
            assert not self._memory.live_bytes, "KV is held by nobody"
