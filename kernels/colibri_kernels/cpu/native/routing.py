"""Routing: each token's top-k experts and their weights, and sorting the (token, expert) assignments by expert."""

from colibri_kernels.common.layout import LANES, MAX_EXPERTS, PENDING, Floats1D, Floats2D, Ints1D, Ints2D
from colibri_kernels.cpu.native.language import helper, kernel
from colibri_kernels.cpu.native.maths import exp, sigmoid, softplus
from colibri_kernels.cpu.native.memory import address_of, float_scratch, floats_at, int_scratch, ints_at, load, store
from colibri_kernels.cpu.native.simd import keep_first, lane, lane_sum, read_f32, splat, square_root

_MASKED = -3e38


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
def _mask_weak_groups(scores: Floats1D, experts: int, groups: int, kept: int) -> None:
    """A group is as strong as its two best experts together."""
    strengths = float_scratch(MAX_EXPERTS)
    order = int_scratch(MAX_EXPERTS)
    size = experts // groups
    for group in range(groups):
        members = floats_at(address_of(scores, group * size), size)
        _rank(members, size, ints_at(address_of(order, 0), 2))
        strengths[group] = members[order[0]] + members[order[1]]
    _rank(strengths, groups, ints_at(address_of(order, 0), groups))
    for rank in range(kept, groups):
        for member in range(size):
            scores[order[rank] * size + member] = _MASKED


@helper
def _weigh(scores: Floats1D, chosen: Ints1D, renormalise: int, weights: Floats1D) -> None:
    total = splat(1e-20)
    for expert in chosen:
        total = total + splat(scores[expert])
    for rank, expert in enumerate(chosen):
        weights[rank] = scores[expert] / lane(total, 0) if renormalise else scores[expert]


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
    weights: Floats2D,
) -> None:
    """The bias steers the choice, and has no part in the routing weights."""
    sigmoids = float_scratch(MAX_EXPERTS)
    biased = float_scratch(MAX_EXPERTS)
    experts = len(bias)
    for token in range(start, stop):
        for first in range(0, experts, LANES):
            store(sigmoids, first, sigmoid(load(logits[token], first)))
            store(biased, first, load(sigmoids, first) + read_f32(address_of(bias, first), experts - first))
        if kept_groups < groups:
            _mask_weak_groups(biased, experts, groups, kept_groups)
        _rank(biased, experts, chosen[token])
        _weigh(sigmoids, chosen[token], renormalise, weights[token])


@kernel
def top_k_sqrt_softplus(
    start: int,
    stop: int,
    logits: Floats2D,
    bias: Floats1D,
    table: Ints2D,
    token_ids: Ints1D,
    chosen: Ints2D,
    weights: Floats2D,
) -> None:
    scores = float_scratch(MAX_EXPERTS)
    biased = float_scratch(MAX_EXPERTS)
    experts = len(bias)
    for token in range(start, stop):
        for first in range(0, experts, LANES):
            store(scores, first, square_root(softplus(load(logits[token], first))))
            store(biased, first, load(scores, first) + read_f32(address_of(bias, first), experts - first))
        if len(table):
            for rank in range(chosen.shape[1]):
                chosen[token, rank] = table[token_ids[token], rank]
        else:
            _rank(biased, experts, chosen[token])
        _weigh(scores, chosen[token], 1, weights[token])


@kernel
def scale_weights(start: int, stop: int, scales: Floats1D, chosen: Ints2D, weights: Floats2D) -> None:
    for token in range(start, stop):
        for rank, expert in enumerate(chosen[token]):
            weights[token, rank] *= scales[expert]


@kernel
def top_k_softmax(start: int, stop: int, logits: Floats2D, experts: int, chosen: Ints2D, weights: Floats2D) -> None:
    top_k = chosen.shape[1]
    for token in range(start, stop):
        scores = logits[token]
        best = chosen[token]
        token_weights = weights[token]
        _rank(scores, experts, best)
        total = splat(0.0)
        for rank in range(top_k):
            score = exp(splat(scores[best[rank]] - scores[best[0]]))
            token_weights[rank] = lane(score, 0)
            total = total + score
        for rank in range(top_k):
            token_weights[rank] /= lane(total, 0)


@kernel
def softmax_over_all(start: int, stop: int, logits: Floats2D, experts: int, chosen: Ints2D, weights: Floats2D) -> None:
    for token in range(start, stop):
        scores = logits[token]
        exp_sums = splat(0.0)
        best = splat(scores[chosen[token, 0]])
        for first in range(0, experts, LANES):
            exp_sums = exp_sums + keep_first(exp(load(scores, first) - best), experts - first, splat(0.0))
        exp_sum = splat(lane_sum(exp_sums))
        for rank in range(chosen.shape[1]):
            weights[token, rank] = lane(exp(splat(scores[chosen[token, rank]]) - best) / exp_sum, 0)


@kernel
def sort_by_expert(
    start: int,
    stop: int,
    chosen: Ints2D,
    tokens: Ints1D,
    expert_offsets: Ints1D,
    sorted_tokens: Ints1D,
    assignments: Ints2D,
    is_pending: Ints1D,
    routing_counts: Ints1D,
    needed: Ints1D,
    counts: Ints1D,
) -> None:
    """A counting sort by expert of the assignments of `tokens`. Those of any others are only counted."""
    top_k = chosen.shape[1]
    experts = len(is_pending)
    for expert in range(experts + 1):
        expert_offsets[expert] = 0
    for token in range(len(chosen)):
        for rank in range(top_k):
            routing_counts[chosen[token, rank]] += 1
    for index in range(len(tokens)):
        for rank in range(top_k):
            expert_offsets[chosen[tokens[index], rank]] += 1
    counts[PENDING] = 0
    for expert in range(experts):
        is_pending[expert] = expert_offsets[expert] > 0
        counts[PENDING] += is_pending[expert]
    needed[0] += counts[PENDING]
    for expert in range(experts):
        expert_offsets[expert + 1] += expert_offsets[expert]
    for index in range(len(tokens) - 1, -1, -1):
        token = tokens[index]
        for rank in range(top_k):
            expert_offsets[chosen[token, rank]] -= 1
            assignments[token, rank] = expert_offsets[chosen[token, rank]]
            sorted_tokens[assignments[token, rank]] = token
