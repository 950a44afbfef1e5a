"""The prefix cache's bookkeeping: the tree of KV blocks, and which of them to evict from disk.

A block's key is a hash of its parent's key and its own tokens, so it stands for the whole prefix. A root's key is a
hash of the user, the weights and the arithmetic, so nothing is ever shared across those.
"""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, KeysView
from dataclasses import dataclass

TOKEN_BYTES = 4
_COMPARED_CHILDREN = 64  # A root has a child for every conversation, and the comparison is only for the log.


@dataclass(eq=False, slots=True)
class KVBlock:
    """A block of KV state, or a snapshot of recurrent state. A snapshot's number is that of the block it lies in."""

    key: bytes
    parent: bytes
    uid: int
    identity: str  # of the weights
    number: int  # its index in its prefix
    tokens: bytes
    nbytes: int
    used_at: float
    snapshot_at: int = 0  # for a snapshot, the number of tokens that it stands for
    fallback_at: int = 0  # and where a prompt would go on from without it, if that is known
    leases: int = 0  # the sequences that use it
    window_leases: int = 0  # those of them whose sliding windows haven't passed it
    is_saved: bool = False
    is_queued: bool = False  # to be saved
    is_writing: bool = False


def child_key(parent: bytes, data: bytes) -> bytes:
    """The hash is cryptographic, or a pasted text could be made to collide with a system prompt."""
    return hashlib.blake2b(data, digest_size=16, key=parent).digest()


def snapshot_key(parent: bytes, tokens: bytes) -> bytes:
    """With this prefix the length is odd, so that it is never a block's key. Nor is it a salt's."""
    return child_key(parent, b"snapshot " + tokens)


_ByParent = dict[bytes, dict[KVBlock, None]]  # the latest last


class PrefixTree:
    """A block may outlast its parent. It is then unreachable until the parent is computed again."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, KVBlock] = {}  # snapshots too
        self._children: _ByParent = {}
        self._snapshots: _ByParent = {}

    def __contains__(self, block: KVBlock) -> bool:
        return self.blocks.get(block.key) is block

    def _siblings(self, block: KVBlock) -> _ByParent:
        return self._snapshots if block.snapshot_at else self._children

    def add(self, block: KVBlock) -> None:
        self.blocks[block.key] = block
        self._siblings(block).setdefault(block.parent, {})[block] = None

    def remove(self, block: KVBlock) -> None:
        if block in self:
            siblings = self._siblings(block)
            del self.blocks[block.key]
            del siblings[block.parent][block]
            if not siblings[block.parent]:
                del siblings[block.parent]

    def children(self, key: bytes) -> KeysView[KVBlock]:
        return self._children.get(key, {}).keys()

    def snapshots(self, key: bytes) -> KeysView[KVBlock]:
        """Those that lie within a block after this one."""
        return self._snapshots.get(key, {}).keys()

    def snapshots_along(self, key: bytes, tokens: bytes) -> list[KVBlock]:
        """Those of them whose tokens start these, in order."""
        if key not in self._snapshots:
            return []
        keys = (snapshot_key(key, tokens[:end]) for end in range(TOKEN_BYTES, len(tokens) + 1, TOKEN_BYTES))
        return [self.blocks[each] for each in keys if each in self.blocks]

    def ancestry(self, block: KVBlock) -> Iterator[KVBlock]:
        """From the block itself towards the root."""
        found: KVBlock | None = block
        while found:
            yield found
            found = self.blocks.get(found.parent)

    def matching_tokens(self, parent: bytes, tokens: bytes) -> int | None:
        """The most of `tokens` that one of this parent's latest children starts with. None if it has no child."""

        def common(known: bytes) -> int:
            differing = (index for index, pair in enumerate(zip(known, tokens, strict=False)) if pair[0] != pair[1])
            return next(differing, min(len(known), len(tokens))) // TOKEN_BYTES

        latest = itertools.islice(reversed(self._children.get(parent, {})), _COMPARED_CHILDREN)
        return max((common(child.tokens) for child in latest), default=None)


def oldest_first(blocks: Iterable[KVBlock]) -> list[KVBlock]:
    """Sort blocks for LRU eviction, each before its parent.

    Only the last block of a prefix has its time of use stored, so that time is first copied to its ancestors.
    """
    by_key = {block.key: block for block in blocks}
    for block in sorted(by_key.values(), key=lambda each: -each.number):
        if parent := by_key.get(block.parent):
            parent.used_at = max(parent.used_at, block.used_at)
    return sorted(by_key.values(), key=lambda each: (each.used_at, -each.number))


class DiskQuota:
    """The blocks that may be on disk, in LRU order for each user.

    A prefix is touched from its end to its start, so the least recently used block is always a leaf, and what many
    conversations share goes last. When bytes or blocks run out, the user who has the most of them is evicted first.
    """

    def __init__(self, budget_bytes: int, overhead_bytes: int, max_blocks: int) -> None:
        self.budget_bytes = budget_bytes
        self._overhead_bytes = overhead_bytes
        self._max_blocks = max_blocks
        self.used_bytes = Counter[int]()  # by user
        self.snapshots: dict[KVBlock, None] = {}
        self.snapshot_bytes = 0
        self._orders: dict[int, OrderedDict[KVBlock, None]] = {}

    def __contains__(self, block: KVBlock) -> bool:
        return block in self._orders.get(block.uid, ())

    def add(self, block: KVBlock) -> None:
        self._orders.setdefault(block.uid, OrderedDict())[block] = None
        self.used_bytes[block.uid] += block.nbytes + self._overhead_bytes
        if block.snapshot_at:
            self.snapshots[block] = None
            self.snapshot_bytes += block.nbytes

    def remove(self, block: KVBlock) -> None:
        del self._orders[block.uid][block]
        self.used_bytes[block.uid] -= block.nbytes + self._overhead_bytes
        if block.snapshot_at:
            del self.snapshots[block]
            self.snapshot_bytes -= block.nbytes

    def touch(self, block: KVBlock) -> None:
        if block in self:
            self._orders[block.uid].move_to_end(block)

    def has_room(self, block: KVBlock | None = None) -> bool:
        nbytes = self.used_bytes.total()
        count = sum(map(len, self._orders.values()))
        if block:
            nbytes += block.nbytes + self._overhead_bytes
            count += 1
        return nbytes <= self.budget_bytes and count <= self._max_blocks

    def victim(self, incoming: KVBlock | None = None) -> KVBlock | None:
        """The block to evict. None if all are leased, or belong to users who have less than `incoming`'s user."""
        if incoming and incoming.nbytes + self._overhead_bytes > self.budget_bytes:
            return None
        counts = Counter({uid: len(order) for uid, order in self._orders.items()})
        is_too_many = counts.total() + (1 if incoming else 0) > self._max_blocks
        usage = counts if is_too_many else self.used_bytes
        for uid, _ in usage.most_common():
            for block in self._orders[uid]:
                if not block.leases:
                    return block
            if incoming and uid == incoming.uid:
                break
        return None
