"""KV blocks on disk, written in the background and within the quota.

One thread makes every change, in order. A file is written before its row is in the index, and a row goes before its
file does. So a crash leaves a file with no row, which the next start deletes, or at worst a row whose read fails.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import lmdb

from colibrid.common.errors import ColibriError
from colibrid.common.os_errors import explain
from colibrid.kv import files
from colibrid.kv.arena import copy_ranges
from colibrid.kv.memory import KVMemory, KVSlot
from colibrid.policy.prefixes import DiskQuota, KVBlock, oldest_first
from colibrid.policy.snapshots import SNAPSHOT_SHARE, least_useful
from colibrid.storage.files import aligned_memory
from colibrid.storage.index import Index

log = logging.getLogger(__name__)

MAX_BLOCKS = 1 << 16  # two million tokens, for 40 MB of bookkeeping
MAX_SNAPSHOTS = 1024  # Choosing one to evict looks at all.
_BATCH_BLOCKS = 16  # This many share one commit of the index.
_READERS = 4
_NOT_SAVED = "KV state is not being saved, and will be computed again: {}"


def warning_of(problems: Iterable[str | None]) -> str | None:
    """One warning for the client and the log, if any of some loads has failed."""
    problem = next(filter(None, problems), None)
    if not problem:
        return None
    warning = f"saved KV state is lost, and will be computed again: {problem}"
    log.warning(warning)
    return warning


class KVDisk:
    def __init__(self, folder: Path, budget_bytes: int, index: Index, memory: KVMemory) -> None:
        self.quota = DiskQuota(budget_bytes, files.HEADER_BYTES, MAX_BLOCKS)
        self.problem: str | None = None  # why the last save failed
        self.on_written: Callable[[], None] = lambda: None
        self._folder = folder
        self._index = index
        self._prefixes = memory.prefixes
        self._memory = memory
        self._writer = ThreadPoolExecutor(1, "colibrid-kv-save")
        self._readers = ThreadPoolExecutor(_READERS, "colibrid-kv-load")
        self._queue: deque[KVBlock] = deque()
        self._saving: asyncio.Task[None] | None = None
        self._progress = asyncio.Event()
        saved = oldest_first(index.kv_blocks())
        self._change(self._delete_strays, {files.path_of(folder, block) for block in saved})
        for block in saved:
            self._prefixes.add(block)
            self.quota.add(block)
        self._make_room(None)

    def _change(self, work: Callable[..., None], *arguments: object) -> None:
        """Run `work` on the writer's thread. Errors are ignored: they cost only disk space or LRU order."""

        def attempt() -> None:
            with suppress(OSError, lmdb.Error):
                work(*arguments)

        self._writer.submit(attempt)

    def _delete_strays(self, known: set[Path]) -> None:
        for pattern in (f"*/*{files.SUFFIX}", f"*/.*{files.SUFFIX}.partial"):
            for path in set(self._folder.glob(pattern)) - known:
                path.unlink()

    def _delete(self, blocks: list[KVBlock]) -> None:
        with suppress(lmdb.Error):  # on a full drive. A row with no file is found out when it is read
            self._index.delete_kv_blocks(blocks)
        for block in blocks:
            files.path_of(self._folder, block).unlink(missing_ok=True)

    def _remove_from_quota(self, block: KVBlock) -> None:
        self.quota.remove(block)
        block.is_saved = block.is_queued = False
        self._memory.update_state(block)

    def discard(self, blocks: list[KVBlock]) -> None:
        on_disk = [block for block in blocks if block in self.quota]
        if on_disk:
            for block in on_disk:
                self._remove_from_quota(block)
            self._change(self._delete, on_disk)

    def _make_room(self, incoming: KVBlock | None) -> bool:
        while not self.quota.has_room(incoming):
            victim = self.quota.victim(incoming)
            if not victim:
                return False
            self.discard([victim])
        return True

    def _make_room_among_snapshots(self, incoming: KVBlock) -> bool:
        room = SNAPSHOT_SHARE * self.quota.budget_bytes - incoming.nbytes
        if room < 0:
            return False
        while self.quota.snapshot_bytes > room or len(self.quota.snapshots) >= MAX_SNAPSHOTS:
            idle = [each for each in self.quota.snapshots if not each.leases]
            victim = least_useful([*idle, incoming], time.time())
            if victim is incoming:
                return False
            self.discard([victim])
        return True

    def offer(self, block: KVBlock) -> None:
        """Queue a block in memory to be saved, unless it is saved already or the quota has no room for it."""
        if block in self.quota or block not in self._prefixes or self._memory.slots[block].is_trimmed:
            return
        if block.snapshot_at and not self._make_room_among_snapshots(block):
            return
        if self._make_room(block):
            self.quota.add(block)
            block.is_queued = True
            self._queue.append(block)
            if not self._saving or self._saving.done():
                self._saving = asyncio.create_task(self._save_all())

    def touch(self, prefix: list[KVBlock]) -> None:
        for block in reversed(prefix):
            self.quota.touch(block)
        last = next((block for block in reversed(prefix) if block.is_saved), None)
        if last:
            self._change(self._index.put_kv_blocks, [last])

    def touch_snapshots(self, snapshots: list[KVBlock]) -> None:
        for snapshot in snapshots:
            self.quota.touch(snapshot)
        if saved := [each for each in snapshots if each.is_saved]:
            self._change(self._index.put_kv_blocks, saved)

    def _write(self, batch: dict[KVBlock, KVSlot]) -> None:
        for block, slot in batch.items():
            files.write_block(self._folder, block, slot.arena.view(slot.number))
        self._index.put_kv_blocks(list(batch))

    async def _save_all(self) -> None:
        while self._queue:
            taken = [self._queue.popleft() for _ in range(min(_BATCH_BLOCKS, len(self._queue)))]
            wanted = [block for block in taken if block in self.quota and not block.is_saved]
            self.discard([block for block in wanted if block not in self._memory.slots])
            batch = {block: self._memory.slots[block] for block in wanted if block in self._memory.slots}
            if batch:
                await self._save(batch)
            self._progress.set()

    async def _save(self, batch: dict[KVBlock, KVSlot]) -> None:
        for block in batch:
            block.is_writing = True
            self._memory.update_state(block)
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, batch))
            self.problem = None
        except (ColibriError, OSError, lmdb.Error) as error:
            if not self.problem:
                log.warning(_NOT_SAVED.format(explain(error)))
                # Every user hears of this, and the path would tell them whose block it was.
                reason = getattr(error.__cause__ or error, "strerror", None)
                self.problem = _NOT_SAVED.format(reason or "see the daemon's log")
            self.discard(list(batch))
        for block in reversed(batch):
            block.is_writing = False
            # A block that was evicted meanwhile is being deleted, even if it has since been queued again.
            block.is_saved = block in self.quota and block not in self._queue
            block.is_queued = block in self.quota and not block.is_saved
            self._memory.update_state(block)
        self.on_written()

    async def _read(self, work: Callable[[], None]) -> str | None:
        try:
            await asyncio.wrap_future(self._readers.submit(work))
        except (ColibriError, OSError) as error:
            return explain(error)
        return None

    async def load(self, block: KVBlock, target: Callable[[], memoryview]) -> str | None:
        """Read a block into `target()`. Returns what went wrong, or None."""
        return await self._read(lambda: files.read_block(self._folder, block, target()))

    async def load_parts(
        self, block: KVBlock, target: Callable[[], memoryview], ranges: Sequence[tuple[int, int]]
    ) -> str | None:
        """The same, for only some ranges of it. None is written until all of the file has been checked."""

        def read() -> None:
            whole = aligned_memory(block.nbytes)
            files.read_block(self._folder, block, whole)
            copy_ranges(whole, target(), ranges)

        return await self._read(read)

    async def wait_while(self, condition: Callable[[], bool]) -> None:
        """Or until nothing is being saved."""
        while self._saving and not self._saving.done() and condition():
            self._progress.clear()
            await self._progress.wait()

    async def flush(self) -> None:
        if self._saving:
            await asyncio.shield(self._saving)
        await asyncio.wrap_future(self._writer.submit(lambda: None))  # This waits for all the work before it.

    def close(self) -> None:
        for threads in (self._writer, self._readers):
            threads.shutdown(cancel_futures=True)
