"""Choosing experts, and seating each token with the experts that it chose."""

from colibri_kernels.layout import LANES, PENDING, Floats2D, Ints1D, Ints2D
from colibri_kernels.native.language import kernel
from colibri_kernels.native.maths import exp
from colibri_kernels.native.memory import load
from colibri_kernels.native.simd import keep_first, lane, lane_sum, splat


@kernel
def top_k_softmax(start: int, stop: int, logits: Floats2D, experts: int, chosen: Ints2D, shares: Floats2D) -> None:
    """Best first, and of equals the lowest index. Whatever the logits hold, the choices are distinct and in range."""
    top_k = chosen.shape[1]
    for token in range(start, stop):
        scores, best, share = logits[token], chosen[token], shares[token]
        for expert in range(experts):
            rank = min(expert, top_k)
            while rank > 0 and scores[expert] > scores[best[rank - 1]]:
                if rank < top_k:
                    best[rank] = best[rank - 1]
                rank -= 1
            if rank < top_k:
                best[rank] = expert
        total = splat(0.0)
        for rank in range(top_k):
            weight = exp(splat(scores[best[rank]] - scores[best[0]]))
            share[rank], total = lane(weight, 0), total + weight
        for rank in range(top_k):
            share[rank] /= lane(total, 0)


@kernel
def share_with_all(start: int, stop: int, logits: Floats2D, experts: int, chosen: Ints2D, shares: Floats2D) -> None:
    for token in range(start, stop):
        scores, masses = logits[token], splat(0.0)
        best = splat(scores[chosen[token, 0]])
        for first in range(0, experts, LANES):
            masses = masses + keep_first(exp(load(scores, first) - best), experts - first, splat(0.0))
        mass = splat(lane_sum(masses))
        for rank in range(chosen.shape[1]):
            shares[token, rank] = lane(exp(splat(scores[chosen[token, rank]]) - best) / mass, 0)


@kernel
def union(
    start: int,
    stop: int,
    chosen: Ints2D,
    first_seats: Ints1D,
    seat_tokens: Ints1D,
    seats: Ints2D,
    is_pending: Ints1D,
    tally: Ints1D,
    counts: Ints1D,
) -> None:
    """A counting sort of the choices by expert."""
    (tokens, top_k), experts = chosen.shape, len(is_pending)
    for expert in range(experts + 1):
        first_seats[expert] = 0
    for token in range(tokens):
        for rank in range(top_k):
            first_seats[chosen[token, rank]] += 1
    counts[PENDING] = 0
    for expert in range(experts):
        tally[expert] += first_seats[expert]
        is_pending[expert] = first_seats[expert] > 0
        counts[PENDING] += is_pending[expert]
    for expert in range(experts):
        first_seats[expert + 1] += first_seats[expert]
    for token in range(tokens - 1, -1, -1):
        for rank in range(top_k):
            first_seats[chosen[token, rank]] -= 1
            seats[token, rank] = first_seats[chosen[token, rank]]
            seat_tokens[seats[token, rank]] = token
