"""The block tables of clients' sequences: shared blocks from the prefix cache, then a tail of private slots."""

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

MAX_SEQUENCES = 1024  # for one client
MAX_ARENAS = 16  # for one user, since each takes a file descriptor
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
    reported_problem: str | None = None  # the last problem with saving that it was warned of

    def sequence(self, number: int) -> Sequence:
        if number not in self.sequences and len(self.sequences) >= MAX_SEQUENCES:
            raise ColibriError(f"a client may have {MAX_SEQUENCES} sequences at a time")
        return self.sequences.setdefault(number, Sequence())

    def last_key(self, sequence: Sequence) -> bytes:
        """The parent of the sequence's next block. Each salt has a tree of prefixes to itself."""
        if sequence.blocks:
            return sequence.blocks[-1].key
        if not sequence.salt:
            return self.arena.root
        # With this prefix the length is odd, so a salt can never hash to the same key as a block's tokens.
        return child_key(self.arena.root, b"salt " + sequence.salt.hex().encode())

    def keys(self, sequence: Sequence, tokens: bytes, count: int) -> Iterator[tuple[bytes, bytes, bytes]]:
        """For each of the sequence's next blocks: its key, its parent's, and the tokens that it depends on."""
        parent = self.last_key(sequence)
        for start in range(0, count * _BLOCK_BYTES, _BLOCK_BYTES):
            own = tokens[start : start + _BLOCK_BYTES + self.lookahead * TOKEN_BYTES]
            key = child_key(parent, own)
            yield key, parent, own
            parent = key


class Sequences:
    """A client's requests must come one at a time."""

    def __init__(self, memory: KVMemory, disk: KVDisk, ram: RamTier) -> None:
        self._prefixes = memory.prefixes
        self._memory = memory
        self._disk = disk
        self._ram = ram
        self._clients: list[KVClient] = []
        disk.on_written = ram.fetcher.serve

    def join(self, uid: int, pid: int, is_owner: bool, identity: str, request: protocol.OpenKV) -> KVClient:
        scope = (uid, identity, request.fingerprint, request.block_bytes, request.lookahead)
        root = child_key(b"", repr(scope).encode())
        if root not in self._memory.arenas:
            self._limit_arenas(uid)
            slot_bytes = round_up(request.block_bytes, protocol.PAGE_BYTES)
            self._memory.arenas[root] = KVArena(root, uid, identity, slot_bytes, self._ram.placement.budget_bytes)
        client = KVClient(self._memory.arenas[root], pid, is_owner, request.lookahead)
        self._clients.append(client)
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
        """When the daemon stops, mark every open sequence as just used. Their memory stays as it is."""
        for client in self._clients:
            for sequence in client.sequences.values():
                self._touch(sequence)

    def limit(self, client: KVClient) -> protocol.KVLimit:
        budget = self._ram.placement.budget_bytes
        share = 1 if client.is_owner else GUEST_SHARE
        weights = self._ram.placement.weight_bytes([self._ram.models[client.arena.identity].cache])
        return protocol.KVLimit(int((budget - weights) * share), budget, share)

    def _room_bytes(self, client: KVClient) -> int:
        whole = self._ram.kv_limit_bytes
        room = whole - self._memory.live_bytes
        if client.is_owner:
            return room
        return min(room, int(whole * GUEST_SHARE) - self._memory.live_by_user[client.arena.uid])

    async def _extend_tail(self, client: KVClient, sequence: Sequence, count: int) -> list[int]:
        """Make room for `count` more slots, allocate them, and return them."""
        arena = client.arena
        nbytes = count * arena.slot_bytes
        first = len(sequence.tail)

        def attempt() -> bool:
            has_room = self._ram.placement.make_room(nbytes)
            if has_room:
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
        """Give a block the tail's slot that holds its state. If the block has a slot already, this one is freed."""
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
        sequence = client.sequence(request.sequence)
        nbytes = request.blocks * client.arena.slot_bytes
        room = self._room_bytes(client)
        if nbytes > room:
            had = len(sequence.blocks) + len(sequence.tail)
            leased = had * client.arena.slot_bytes
            budget = self._ram.placement.budget_bytes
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
        sequence = client.sequence(request.sequence)
        room = self._room_bytes(client)
        found: list[KVBlock] = []
        if sequence.tail:
            raise ColibriError("a sequence that has a tail can't take on more of a prefix")
        sequence.salt = request.salt
        most = (len(request.tokens) - TOKEN_BYTES) // _BLOCK_BYTES
        for key, _, _ in client.keys(sequence, request.tokens, most):
            block = self._prefixes.blocks.get(key)
            if not block:
                break
            if not block.leases or block not in self._memory.slots:  # A block in use is counted already.
                room -= block.nbytes
            if room < 0:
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
        parent = client.last_key(sequence)
        reused = len(sequence.blocks)
        matched = self._prefixes.matching_tokens(parent, rest)
        if matched is not None and matched < min(len(rest) // TOKEN_BYTES, KV_BLOCK_TOKENS + client.lookahead):
            start = reused * KV_BLOCK_TOKENS
            log.info(
                "process %d reuses %d tokens: its prompt first differs at token %d", client.pid, start, start + matched
            )

    async def _load(self, client: KVClient, sequence: Sequence, blocks: list[KVBlock]) -> str | None:
        """Read these blocks from disk. Returns one warning if any are lost."""
        if not blocks:
            return None
        await self._extend_tail(client, sequence, len(blocks))
        slots = sequence.tail
        sequence.tail = []
        loads = (self._disk.load(x, partial(client.arena.view, slot)) for x, slot in zip(blocks, slots, strict=True))
        problems = await asyncio.gather(*loads)
        for block, slot, problem in zip(blocks, slots, problems, strict=True):
            if problem:
                self._shorten_tail(client, [slot])
                self._disk.discard([block])
            else:
                self._adopt_slot(client, block, slot)
        problem = next(filter(None, problems), None)
        if not problem:
            return None
        warning = f"saved KV state is lost, and will be computed again: {problem}"
        log.warning(warning)
        return warning

    def commit(self, client: KVClient, request: protocol.CommitKV) -> protocol.Slots:
        sequence = client.sequence(request.sequence)
        arena = client.arena
        count, rest = divmod(len(request.tokens) - client.lookahead * TOKEN_BYTES, _BLOCK_BYTES)
        if rest or not 0 < count <= len(sequence.tail):
            raise ColibriError("these tokens don't fill blocks of the sequence's tail")
        for key, parent, tokens in client.keys(sequence, request.tokens, count):
            block = self._prefixes.blocks.get(key)
            if not block:
                block = KVBlock(
                    key=key,
                    parent=parent,
                    uid=arena.uid,
                    identity=arena.identity,
                    number=len(sequence.blocks),
                    tokens=tokens,
                    nbytes=arena.slot_bytes,
                    used_at=time.time(),
                )
                if not sequence.blocks or sequence.blocks[-1] in self._prefixes:  # or the prefix was deleted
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
            assert not self._memory.live_bytes, "KV state is leased, but there is no client"
