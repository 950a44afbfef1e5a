"""Choosing experts, and seating each token with the experts that it chose."""

from colibri_kernels.common.layout import LANES, MAX_EXPERTS, PENDING, Floats1D, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import helper, kernel
from colibri_kernels.cpu.native.maths import exp
from colibri_kernels.cpu.native.memory import at, float_scratch, floats_at, int_scratch, ints_at, load, store
from colibri_kernels.cpu.native.simd import keep_first, lane, lane_sum, read_f32, splat

_BARRED = -3e38


@helper
def _rank(scores: Floats1D, count: int, best: Ints1D) -> None:
    """Best first, and of equals the lowest index. Whatever the scores hold, the choices are distinct and in range."""
    for index in range(count):
        rank = min(index, len(best))
        while rank > 0 and scores[index] > scores[best[rank - 1]]:
            if rank < len(best):
                best[rank] = best[rank - 1]
            rank -= 1
        if rank < len(best):
            best[rank] = index


@helper
def _bar_weak_groups(scores: Floats1D, experts: int, groups: int, kept: int) -> None:
    """A group is as strong as its two best experts together."""
    strengths, order, size = float_scratch(MAX_EXPERTS), int_scratch(MAX_EXPERTS), experts // groups
    for group in range(groups):
        members = floats_at(at(scores, group * size), size)
        _rank(members, size, ints_at(at(order, 0), 2))
        strengths[group] = members[order[0]] + members[order[1]]
    _rank(strengths, groups, ints_at(at(order, 0), groups))
    for rank in range(kept, groups):
        for member in range(size):
            scores[order[rank] * size + member] = _BARRED


@kernel
def top_k_sigmoid(
    start: int,
    stop: int,
    logits: Floats2D,
    bias: Floats1D,
    groups: int,
    kept_groups: int,
    renormalise: int,
    chosen: Ints2D,
    shares: Floats2D,
) -> None:
    """The bias steers the choice, and has no part in the shares."""
    plain, biased, experts = float_scratch(MAX_EXPERTS), float_scratch(MAX_EXPERTS), len(bias)
    for token in range(start, stop):
        for first in range(0, experts, LANES):
            store(plain, first, splat(1.0) / (splat(1.0) + exp(splat(0.0) - load(logits[token], first))))
            store(biased, first, load(plain, first) + read_f32(at(bias, first), experts - first))
        if kept_groups < groups:
            _bar_weak_groups(biased, experts, groups, kept_groups)
        _rank(biased, experts, chosen[token])
        total = splat(1e-20)
        for expert in chosen[token]:
            total = total + splat(plain[expert])
        for rank, expert in enumerate(chosen[token]):
            shares[token, rank] = plain[expert] / lane(total, 0) if renormalise else plain[expert]


@kernel
def scale_shares(start: int, stop: int, scales: Floats1D, chosen: Ints2D, shares: Floats2D) -> None:
    for token in range(start, stop):
        for rank, expert in enumerate(chosen[token]):
            shares[token, rank] *= scales[expert]


@kernel
def top_k_softmax(start: int, stop: int, logits: Floats2D, experts: int, chosen: Ints2D, shares: Floats2D) -> None:
    top_k = chosen.shape[1]
    for token in range(start, stop):
        scores, best, share = logits[token], chosen[token], shares[token]
        _rank(scores, experts, best)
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
