"""Which card gets which of a model's layers, and which slabs of a card are reserved for dense weights or state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# However large the dense weights are, they leave this share of each card for KV state and scratch.
STATE_SHARE = 1 / 8


def dense_slabs(is_available: NDArray[np.bool_]) -> int:
    """How many neighbouring slabs of a card a model's dense weights may take."""
    edges = np.flatnonzero(np.diff(is_available, prepend=False, append=False))
    longest_run = int((edges[1::2] - edges[::2]).max(initial=0))
    for_state = max(1, int(STATE_SHARE * len(is_available)))
    return max(0, min(longest_run, int(is_available.sum()) - for_state))


def split_layers(dense_bytes: Sequence[int], expert_bytes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """The card for each of the first layers. The layers after those stay on the CPU.

    Each card takes neighbouring layers, whose dense weights must fit in its room. A layer's experts will go to the same
    card, so cards share the model's whole size by their rooms, where they have the choice.
    """
    cards: list[int] = []
    sizes = np.add(dense_bytes, expert_bytes)
    for card, room in enumerate(rooms):
        later_room = sum(rooms[card + 1 :])
        share = room / max(1, room + later_room) * sizes[len(cards) :].sum()
        first = len(cards)
        for layer in range(first, len(sizes)):
            has_its_share = sizes[first:layer].sum() + sizes[layer] / 2 > share
            if sum(dense_bytes[first : layer + 1]) > room or (has_its_share and sum(dense_bytes[layer:]) <= later_room):
                break
            cards.append(card)
    return cards


def choose_run(is_reserved: NDArray[np.bool_], has_experts: NDArray[np.bool_], count: int) -> int | None:
    """The first of `count` neighbouring slabs, none of them reserved, which displace the fewest experts.

    Of equal runs it is the lowest. Experts fill a card from the other end, the hottest first.
    """
    starts = [start for start in range(len(is_reserved) - count + 1) if not is_reserved[start : start + count].any()]
    return min(starts, key=lambda start: int(has_experts[start : start + count].sum()), default=None)
