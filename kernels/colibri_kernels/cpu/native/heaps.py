"""Keeping the best of many scored positions, or groups of them.

A candidate is one integer, which orders by score and then by lowest number. So the best of them are the same however
they are shared between threads, and they fit a heap of fixed size however long the context is.
"""

from colibri_kernels.common.layout import Ints1D
from colibri_kernels.cpu.native.language import helper

_EMPTY = -(1 << 63)
_LOW_HALF = (1 << 32) - 1


@helper
def empty(heap: Ints1D) -> None:
    for index in range(len(heap)):
        heap[index] = _EMPTY


@helper
def sift_down(heap: Ints1D, size: int, index: int, value: int) -> None:
    """Put `value` at `index` or below it. The least is on top."""
    while 2 * index + 1 < size:
        child = 2 * index + 1
        child += child + 1 < size and heap[child + 1] < heap[child]
        if heap[child] >= value:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = value


@helper
def offer(heap: Ints1D, candidate: int) -> None:
    if candidate > heap[0]:
        sift_down(heap, len(heap), 0, candidate)


@helper
def candidate_of(score_bits: int, number: int) -> int:
    return (score_bits if score_bits >= 0 else score_bits ^ 0x7FFFFFFF) << 32 | _LOW_HALF - number


@helper
def number_of(candidate: int) -> int:
    return _LOW_HALF - (candidate & _LOW_HALF)
