"""The shared memory for one user's KV blocks, or recurrent state, of one model: a sparse memfd, cut into slots."""

import fcntl
import mmap
import os
import time
from collections import deque
from collections.abc import Sequence

from colibrid.common.mapping import punch_hole
from colibrid.ipc.protocol import Windows
from colibrid.policy.prefixes import KVBlock


def copy_ranges(source: memoryview, target: memoryview, ranges: Sequence[tuple[int, int]]) -> None:
    for start, stop in ranges:
        target[start:stop] = source[start:stop]


class KVArena:
    def __init__(
        self, root: bytes, uid: int, identity: str, slot_bytes: int, budget_bytes: int, windows: Windows
    ) -> None:
        self.root = root  # the key that all its prefixes start from
        self.uid = uid
        self.identity = identity
        self.slot_bytes = slot_bytes
        self.windows = windows
        self.window_bytes = windows.freed_bytes(slot_bytes)
        self.trimmed: set[int] = set()  # the slots without the pages of their layers that have windows
        self.clients = self.used_slots = 0
        # Slots are taken in rotation from twice what the budget holds, so a freed one is not reused for a long time.
        self._slots = 2 * (budget_bytes // (slot_bytes - self.window_bytes) + 1)
        self._next = 0
        self._freed: deque[int] = deque()
        self.descriptor = os.memfd_create("colibrid-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.descriptor, self._slots * slot_bytes)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        os.fchmod(self.descriptor, 0o600)

    @property
    def used_bytes(self) -> int:
        return self.used_slots * self.slot_bytes - len(self.trimmed) * self.window_bytes

    def bytes_of(self, slot: int) -> int:
        return self.slot_bytes - self.window_bytes if slot in self.trimmed else self.slot_bytes

    def new_block(self, key: bytes, parent: bytes, number: int, tokens: bytes, snapshot_at: int = 0) -> KVBlock:
        """The record of a block, or a snapshot, of this user and model. It has no slot yet."""
        return KVBlock(
            key=key,
            parent=parent,
            uid=self.uid,
            identity=self.identity,
            number=number,
            tokens=tokens,
            nbytes=self.slot_bytes,
            used_at=time.time(),
            snapshot_at=snapshot_at,
        )

    def take(self) -> int:
        self.used_slots += 1
        if self._next == self._slots:
            return self._freed.popleft()
        self._next += 1
        return self._next - 1

    def fill(self, slots: list[int]) -> None:
        """Allocate the slots' pages. They are charged to whoever touches them first, and that should be the daemon."""
        for slot in slots:
            os.posix_fallocate(self.descriptor, slot * self.slot_bytes, self.slot_bytes)

    def give_back(self, slot: int) -> None:
        punch_hole(self.descriptor, slot * self.slot_bytes, self.slot_bytes)
        self.trimmed.discard(slot)
        self._freed.append(slot)
        self.used_slots -= 1

    def trim(self, slot: int) -> None:
        for start, stop in self.windows.ranges:
            punch_hole(self.descriptor, slot * self.slot_bytes + start, stop - start)
        self.trimmed.add(slot)

    def clear(self, slot: int) -> None:
        punch_hole(self.descriptor, slot * self.slot_bytes, self.slot_bytes)
        self.fill([slot])

    def copy(self, source: int, target: int) -> None:
        os.preadv(self.descriptor, [self.view(target)], source * self.slot_bytes)

    def view(self, slot: int) -> memoryview:
        """Map one slot. It is unmapped when the view is garbage-collected."""
        return memoryview(mmap.mmap(self.descriptor, self.slot_bytes, offset=slot * self.slot_bytes))

    def close(self) -> None:
        os.close(self.descriptor)
