"""A client's allocator for VRAM. It leases whole slabs from the daemon, so that one budget covers them too."""

import bisect
from collections.abc import Callable

from colibri_client.gpu.card import ALIGNMENT
from colibri_kernels.common.layout import ceil_div
from colibrid.common.sizes import round_up


class OutOfVramError(Exception):
    pass


class LeasedMemory:
    """First fit over a sorted list of free ranges. Offsets count from the start of the daemon's allocation."""

    def __init__(
        self, slab_bytes: int, lease: Callable[[int], int | None], release: Callable[[list[int]], None]
    ) -> None:
        """`lease` returns the first of so many neighbouring slabs, or None."""
        self._slab_bytes = slab_bytes
        self._lease = lease
        self._release = release
        self._free: list[tuple[int, int]] = []  # starts and stops, none of which touch
        self._sizes: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        nbytes = round_up(max(1, nbytes), ALIGNMENT)
        if all(stop - start < nbytes for start, stop in self._free):
            count = ceil_div(nbytes, self._slab_bytes)
            first = self._lease(count)
            if first is None:
                raise OutOfVramError
            self._add_free(first * self._slab_bytes, (first + count) * self._slab_bytes)
        index = next(index for index, (start, stop) in enumerate(self._free) if stop - start >= nbytes)
        start, stop = self._free.pop(index)
        if start + nbytes < stop:
            self._free.insert(index, (start + nbytes, stop))
        self._sizes[start] = nbytes
        return start

    def free(self, offset: int) -> None:
        self._add_free(offset, offset + self._sizes.pop(offset))

    def _add_free(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            _, stop = self._free.pop(index)
        if index and self._free[index - 1][1] == start:
            index -= 1
            start, _ = self._free.pop(index)
        self._free.insert(index, (start, stop))

    @property
    def has_empty_slabs(self) -> bool:
        return any(round_up(start, self._slab_bytes) + self._slab_bytes <= stop for start, stop in self._free)

    def trim(self) -> None:
        """Give back the slabs that hold nothing. The GPU must have finished with them."""
        size = self._slab_bytes
        slabs: list[int] = []
        kept = []
        for start, stop in self._free:
            whole = range(ceil_div(start, size), stop // size)
            slabs += whole
            kept += [(start, whole.start * size), (whole.stop * size, stop)] if whole else [(start, stop)]
        self._free = [(start, stop) for start, stop in kept if start < stop]
        if slabs:
            self._release(slabs)
