"""Striping one expert's blocks over several drives, so that they all finish together, and sizing each read."""

from collections.abc import Sequence

from colibrid.common.sizes import MIB

# This is wall time, not busy time: what a drive did before a pause says little about it now.
_HALF_LIFE_SECONDS = 0.5
# A thread may wait a millisecond or two for a core that clients keep busy, and each part must outlast that. But one
# that has started can't be cancelled or overtaken.
_PART_SECONDS = 0.005
_SMALLEST_PART_BYTES = 4 * MIB
_LARGEST_PART_BYTES = 12 * MIB


class Throughput:
    """A moving average of bytes per busy second. It is 0 until something has been measured."""

    def __init__(self) -> None:
        self.measured_at = -float("inf")
        self._bytes = self._seconds = 0.0

    @property
    def rate(self) -> float:
        return self._bytes / self._seconds if self._seconds else 0.0

    def add(self, nbytes: int, seconds: float, now: float) -> None:
        kept = 0.5 ** (max(0, now - self.measured_at) / _HALF_LIFE_SECONDS)
        self._bytes = self._bytes * kept + nbytes
        self._seconds = self._seconds * kept + seconds
        self.measured_at = now


def part_bytes_for(rate: float) -> int:
    return min(max(int(rate * _PART_SECONDS), _SMALLEST_PART_BYTES), _LARGEST_PART_BYTES)


def share_blocks(blocks: int, backlogs: Sequence[float], rates: Sequence[float]) -> list[int]:
    """Each block goes to the drive that would finish it first. A backlog is in blocks; a rate of 0 is unknown."""
    fastest = max(rates) or 1.0
    shares = [0] * len(rates)
    for _ in range(blocks):
        first = min(range(len(rates)), key=lambda d: (backlogs[d] + shares[d] + 1) / (rates[d] or fastest))
        shares[first] += 1
    return shares
