"""The images in one sequence: what they do to its positions, to its keys in the prefix cache, and to its chunks."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from colibri_kernels.common.layout import Floats2D, Ints1D, Ints2D
from colibri_kernels.ops.attention import AXES

_NO_TOKEN = 1 << 31  # No vocabulary has such an id.


class ImageSpan(NamedTuple):
    start: int  # its first placeholder. The token before that opens it
    rows: int
    columns: int
    digest: bytes = b""
    is_bidirectional: bool = True

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Images:
    def __init__(self, spans: Iterable[ImageSpan] = ()) -> None:
        self.spans = [*spans]  # in order
        self.embeddings: dict[ImageSpan, Floats2D] = {}  # of those that are still to be computed here

    def _within(self, start: int, stop: int) -> Iterator[tuple[ImageSpan, slice, Ints1D]]:
        """Each image that these positions reach, with where it lies among them, and which of its tokens those are."""
        for image in self.spans:
            first, end = max(start, image.start), min(stop, image.stop)
            if first < end:
                yield image, slice(first - start, end - start), np.arange(first - image.start, end - image.start)

    def any_within(self, start: int, stop: int) -> bool:
        return any(start < image.stop and image.start < stop for image in self.spans)

    def keys(self, tokens: list[int], start: int = 0) -> list[int]:
        """What the prefix cache knows tokens by, of which the first lies at `start`.

        Two images of one size have the same tokens, so an image's are replaced by a hash of it. The token that opens it
        is too, so that even the state of its first placeholder is told by 62 bits.
        """
        keys = tokens
        for image in self.spans:
            opening = image.start - 1
            first, end = max(start, opening), min(start + len(tokens), image.stop)
            if first < end:
                hashed = np.frombuffer(hashlib.shake_128(image.digest).digest(4 * (end - opening)), "<u4")
                keys = [*tokens] if keys is tokens else keys
                keys[first - start : end - start] = (hashed[first - opening :] | _NO_TOKEN).tolist()
        return keys

    def positions_by_axis(self, start: int, stop: int) -> Ints2D:
        """Text has one position for its time, row and column. An image takes only as many as its longer side."""
        positions = np.arange(start, stop).repeat(AXES).reshape(-1, AXES)
        for image in self.spans:
            positions[max(0, image.stop - start) :] -= image.stop - image.start - max(image.rows, image.columns)
        for image, place, numbers in self._within(start, stop):
            positions[place] += np.column_stack([0 * numbers, *np.divmod(numbers, image.columns)]) - numbers[:, None]
        return positions

    def last_positions(self, start: int, stop: int) -> Ints1D:
        last = np.arange(start, stop)
        for image, place, _ in self._within(start, stop):
            if image.is_bidirectional:
                assert image.stop <= stop, "a chunk must not end inside such an image"
                last[place] = image.stop - 1
        return last

    def addresses(self, start: int, stop: int) -> Ints1D:
        """Of each token's embedding, or 0 for text."""
        addresses = np.zeros(stop - start, np.int64)
        for image, place, numbers in self._within(start, stop):
            addresses[place] = self.embeddings[image].ctypes.data + numbers * self.embeddings[image].strides[0]
        return addresses

    def chunk_size(self, start: int, wanted: int) -> int:
        """A chunk that would end among tokens that see each other stops before them, or else takes them all."""
        for image in self.spans:
            if image.is_bidirectional and image.start < start + wanted < image.stop and wanted:
                return (image.start if image.start > start else image.stop) - start
        return wanted
