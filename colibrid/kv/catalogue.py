"""Listing, copying and deleting KV state. A user can learn of no block but their own."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from colibrid.common.errors import ColibriError
from colibrid.formats.stages import whole_identity
from colibrid.ipc import protocol
from colibrid.ipc.protocol import KV_BLOCK_TOKENS
from colibrid.kv.disk import KVDisk
from colibrid.kv.memory import KVMemory
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock
from colibrid.storage.files import aligned_memory

_LISTED_SNAPSHOTS = 64  # for each prefix


class _Snapshots(NamedTuple):
    latest: tuple[int, ...] = ()  # their positions
    nbytes: int = 0  # of all

    def plus(self, more: Collection[KVBlock]) -> "_Snapshots":
        if not more:
            return self
        positions = (*self.latest, *sorted(each.snapshot_at for each in more))
        return _Snapshots(positions[-_LISTED_SNAPSHOTS:], self.nbytes + sum(each.nbytes for each in more))


class KVCatalogue:
    def __init__(self, memory: KVMemory, disk: KVDisk) -> None:
        self._prefixes = memory.prefixes
        self._memory = memory
        self._disk = disk

    def usage(self, uid: int) -> protocol.KVUsage:
        in_ram = sum(arena.used_bytes for arena in self._memory.arenas.values() if arena.uid == uid)
        quota = self._disk.quota
        return protocol.KVUsage(in_ram, quota.used_bytes[uid], quota.budget_bytes, self._disk.problem)

    def prefixes(self, uid: int, names: Mapping[str, str]) -> list[protocol.Prefix]:
        """One entry for each leaf of the user's tree, the latest first. `names` maps identities to models' names."""
        # For each block whose ancestors are all there, the snapshots on the way to it.
        paths: dict[bytes, _Snapshots] = {}
        own = sorted(self._blocks_of(uid), key=lambda each: each.number)
        for block in own:
            if not block.number or block.parent in paths:
                before = paths.get(block.parent, _Snapshots())
                paths[block.key] = before.plus(self._prefixes.snapshots_along(block.parent, block.tokens))
        ends = [block for block in own if block.key in paths and not self._prefixes.children(block.key)]
        return [self._prefix(end, paths[end.key], names) for end in sorted(ends, key=lambda each: -each.used_at)]

    def _blocks_of(self, uid: int) -> list[KVBlock]:
        return [each for each in self._prefixes.blocks.values() if each.uid == uid and not each.snapshot_at]

    def _prefix(self, end: KVBlock, on_the_way: _Snapshots, names: Mapping[str, str]) -> protocol.Prefix:
        snapshots = on_the_way.plus(self._prefixes.snapshots(end.key))
        return protocol.Prefix(
            id=end.key.hex(),
            model=names.get(whole_identity(end.identity)),
            tokens=(end.number + 1) * KV_BLOCK_TOKENS,
            blocks=end.number + 1,
            size_bytes=(end.number + 1) * end.nbytes + snapshots.nbytes,
            on_disk=end.is_saved,
            used_at=end.used_at,
            snapshots=list(snapshots.latest),
        )

    def _find(self, uid: int, prefix: str) -> KVBlock:
        """Find a block by its id, which may be shortened."""
        found = [block for block in self._blocks_of(uid) if block.key.hex().startswith(prefix)]
        if len(found) != 1 or len(prefix) < protocol.SHORT_ID_DIGITS:
            raise ColibriError(
                f"there is no KV state with the id {prefix!r:.100}. `colibrid kv list` shows what there is"
            )
        return found[0]

    async def copy(self, uid: int, request: protocol.ReadKV) -> protocol.KVCopy:
        end = self._find(uid, request.prefix)
        block = next((each for each in self._prefixes.ancestry(end) if each.number == request.block), None)
        if not block:
            raise ColibriError(f"{request.prefix} has no block {request.block}: it ends with block {end.number}")
        tokens = list(memoryview(block.tokens[: KV_BLOCK_TOKENS * TOKEN_BYTES]).cast("I"))
        slot = self._memory.slots.get(block)
        if slot and not slot.is_trimmed:
            return protocol.KVCopy(tokens, os.pread(slot.arena.descriptor, block.nbytes, slot.number * block.nbytes))
        if not block.is_saved:
            raise ColibriError(
                f"block {request.block} is not whole: its sliding windows were freed, and it isn't on disk"
            )
        state = aligned_memory(block.nbytes)
        if problem := await self._disk.load(block, lambda: state):
            self._disk.discard([block])
            raise ColibriError(problem)
        return protocol.KVCopy(tokens, bytes(state))

    async def delete_prefix(self, uid: int, prefix: str) -> int:
        """Delete a prefix from its end, back to where another prefix branches off."""
        end = self._find(uid, prefix)
        to_delete = {end}
        for block in self._prefixes.ancestry(end):
            if block is not end and not self._prefixes.children(block.key) <= to_delete:
                break
            to_delete.add(block)
        # A snapshot just after the branch may hold some of the deleted tokens too.
        for key in {end.key, *(block.parent for block in to_delete)}:
            to_delete.update(self._prefixes.snapshots(key))
        return await self.delete(to_delete.__contains__)

    async def delete(self, should_delete: Callable[[KVBlock], bool]) -> int:
        """Returns the bytes deleted, once their files are gone. A sequence that uses the blocks can still finish."""
        blocks = [block for block in self._prefixes.blocks.values() if should_delete(block)]
        for block in blocks:
            self._prefixes.remove(block)
        self._disk.discard(blocks)
        for block in blocks:
            self._memory.update_state(block)
        await self._disk.flush()
        return sum(block.nbytes for block in blocks)

    async def unload(self, is_chosen: Callable[[KVBlock], bool]) -> None:
        """Give back the memory of idle blocks, after saving those that can be."""
        await self._disk.flush()
        self._memory.drop_idle([block for block in self._memory.idle_blocks() if is_chosen(block)])
