"""The tree of token prefixes whose KV state we have, and which of its blocks to give up.

A block's key is a hash of its parent's and its own tokens, so it stands for the whole prefix. A root's key is a hash of
the user, the weights and the arithmetic, so nothing is ever shared across those.
"""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, KeysView
from dataclasses import dataclass

TOKEN_BYTES = 4
_COMPARED_CHILDREN = 64  # it is only for the log, and a root has one for every conversation


@dataclass(eq=False, slots=True)
class KVBlock:
    key: bytes
    parent: bytes
    uid: int
    identity: str  # of the weights
    number: int  # in its prefix
    tokens: bytes
    nbytes: int
    used_at: float
    leases: int = 0  # by sequences
    is_saved: bool = False
    is_writing: bool = False


def child_key(parent: bytes, data: bytes) -> bytes:
    """Cryptographic, since a pasted text could otherwise be made to collide with a system prompt."""
    return hashlib.blake2b(data, digest_size=16, key=parent).digest()


class PrefixTree:
    """A block may outlast its parent. It is then out of reach until the parent is computed again."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, KVBlock] = {}
        self._children: dict[bytes, dict[KVBlock, None]] = {}  # the latest last

    def __contains__(self, block: KVBlock) -> bool:
        return self.blocks.get(block.key) is block

    def add(self, block: KVBlock) -> None:
        self.blocks[block.key] = block
        self._children.setdefault(block.parent, {})[block] = None

    def remove(self, block: KVBlock) -> None:
        if block in self:
            del self.blocks[block.key]
            del self._children[block.parent][block]
            if not self._children[block.parent]:
                del self._children[block.parent]

    def children(self, key: bytes) -> KeysView[KVBlock]:
        return self._children.get(key, {}).keys()

    def ancestry(self, block: KVBlock) -> Iterator[KVBlock]:
        """From the block itself towards the root."""
        found: KVBlock | None = block
        while found:
            yield found
            found = self.blocks.get(found.parent)

    def matching_tokens(self, parent: bytes, tokens: bytes) -> int | None:
        """How many of these tokens one of the latest continuations starts with. None if there is no continuation."""

        def common(known: bytes) -> int:
            differing = (index for index, pair in enumerate(zip(known, tokens, strict=False)) if pair[0] != pair[1])
            return next(differing, min(len(known), len(tokens))) // TOKEN_BYTES

        latest = itertools.islice(reversed(self._children.get(parent, {})), _COMPARED_CHILDREN)
        return max((common(child.tokens) for child in latest), default=None)


def oldest_first(blocks: Iterable[KVBlock]) -> list[KVBlock]:
    """Only the end of a prefix has its time stored. Pass those up, and put every block before its parent."""
    by_key = {block.key: block for block in blocks}
    for block in sorted(by_key.values(), key=lambda each: -each.number):
        if parent := by_key.get(block.parent):
            parent.used_at = max(parent.used_at, block.used_at)
    return sorted(by_key.values(), key=lambda each: (each.used_at, -each.number))


class DiskQuota:
    """The blocks that have a place on disk.

    A prefix is touched from its end to its start, so the least recently used block is always a leaf, and what many
    conversations share goes last. The user who has the most of what has run out gives way first.
    """

    def __init__(self, budget_bytes: int, overhead_bytes: int, max_blocks: int) -> None:
        self.budget_bytes, self._overhead_bytes, self._max_blocks = budget_bytes, overhead_bytes, max_blocks
        self.used_bytes = Counter[int]()  # by user
        self._orders: dict[int, OrderedDict[KVBlock, None]] = {}

    def __contains__(self, block: KVBlock) -> bool:
        return block in self._orders.get(block.uid, ())

    def add(self, block: KVBlock) -> None:
        self._orders.setdefault(block.uid, OrderedDict())[block] = None
        self.used_bytes[block.uid] += block.nbytes + self._overhead_bytes

    def remove(self, block: KVBlock) -> None:
        del self._orders[block.uid][block]
        self.used_bytes[block.uid] -= block.nbytes + self._overhead_bytes

    def touch(self, block: KVBlock) -> None:
        if block in self:
            self._orders[block.uid].move_to_end(block)

    def has_room(self, block: KVBlock | None = None) -> bool:
        nbytes, count = (block.nbytes + self._overhead_bytes, 1) if block else (0, 0)
        count += sum(map(len, self._orders.values()))
        return self.used_bytes.total() + nbytes <= self.budget_bytes and count <= self._max_blocks

    def victim(self, incoming: KVBlock | None = None) -> KVBlock | None:
        """None if only blocks in use are left, or only those of users who have less than the newcomer's."""
        if incoming and incoming.nbytes + self._overhead_bytes > self.budget_bytes:
            return None
        counts = Counter({uid: len(order) for uid, order in self._orders.items()})
        is_too_many = counts.total() + bool(incoming) > self._max_blocks
        for uid, _ in (counts if is_too_many else self.used_bytes).most_common():
            if found := next((block for block in self._orders[uid] if not block.leases), None):
                return found
            if incoming and uid == incoming.uid:
                break
        return None
