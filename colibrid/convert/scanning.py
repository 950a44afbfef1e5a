"""Reading a whole copy of a model, block by block, at the drive's speed and in little memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.common.terminal import progress_bar
from colibrid.formats.blocks import ChecksumBlock
from colibrid.ipc.protocol import Fault
from colibrid.storage.copies import Copy

T = TypeVar("T")


def in_order(work: Callable[[ChecksumBlock], T], blocks: Iterable[ChecksumBlock]) -> Iterator[T]:
    """Like `Executor.map`, but it runs only a little ahead of its consumer, to bound memory."""
    threads = min(32, max(8, default_threads()))
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[T]] = deque()
        for block in blocks:
            running.append(pool.submit(work, block))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _scan(copy: Copy, title: str, work: Callable[[ChecksumBlock], T]) -> Iterator[T]:
    places = copy.contents.places

    def sized(block: ChecksumBlock) -> tuple[T, int]:
        return work(block), block.nbytes

    with progress_bar(title, sum(run.nbytes for place in places.values() for run in place.runs)) as advance:
        for result, nbytes in in_order(sized, (block for item in sorted(places) for block in copy.blocks_of(item))):
            advance(nbytes)
            yield result


def read_all(copy: Copy) -> None:
    """Read every block, so that each has a checksum."""
    for _ in _scan(copy, "Recording checksums", copy.read_alone):
        pass


def find_faults(copy: Copy) -> list[Fault]:
    def fault(block: ChecksumBlock) -> Fault | None:
        try:
            copy.read_alone(block)
        except ColibriError as error:
            return Fault(str(copy.contents.folder / block.file), str(error))
        return None

    return list(dict.fromkeys(filter(None, _scan(copy, "Checking", fault))))
