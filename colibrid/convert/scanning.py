"""Reading a whole copy of a model, block by block, at the drive's speed and in little memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.common.terminal import progress_bar
from colibrid.formats.blocks import LARGEST_BLOCK_BYTES, TABLE_BLOCK_BYTES, ChecksumBlock
from colibrid.ipc.protocol import Fault
from colibrid.storage.copies import Copy

T = TypeVar("T")
Task = TypeVar("Task")


def in_order(work: Callable[[Task], T], tasks: Iterable[Task]) -> Iterator[T]:
    """Like `Executor.map`, but it runs only a little ahead of its consumer, to bound memory."""
    threads = min(32, max(8, default_threads()))
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[T]] = deque()
        for task in tasks:
            running.append(pool.submit(work, task))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _reads(copy: Copy) -> Iterator[list[ChecksumBlock]]:
    """Each block is read alone, except that a table's small ones are read many at a time."""
    for item in sorted(copy.contents.places):
        blocks = copy.blocks_of(item)
        step = LARGEST_BLOCK_BYTES // TABLE_BLOCK_BYTES if copy.is_of_table(item) else 1
        yield from (blocks[start : start + step] for start in range(0, len(blocks), step))


def _scan(copy: Copy, title: str, work: Callable[[list[ChecksumBlock]], T]) -> Iterator[T]:
    def sized(blocks: list[ChecksumBlock]) -> tuple[T, int]:
        return work(blocks), sum(block.nbytes for block in blocks)

    total = sum(run.nbytes for place in copy.contents.places.values() for run in place.runs)
    with progress_bar(title, total) as advance:
        for result, nbytes in in_order(sized, _reads(copy)):
            advance(nbytes)
            yield result


def read_all(copy: Copy) -> None:
    """Read every block, so that each has a checksum."""
    for _ in _scan(copy, "Recording checksums", lambda blocks: copy.read_alone(*blocks)):
        pass


def find_faults(copy: Copy) -> list[Fault]:
    def fault(blocks: list[ChecksumBlock]) -> Fault | None:
        try:
            copy.read_alone(*blocks)
        except ColibriError as error:
            return Fault(str(copy.contents.folder / blocks[0].file), str(error))
        return None

    return list(dict.fromkeys(filter(None, _scan(copy, "Checking", fault))))
