"""Routing, and summing the chosen experts' outputs. `block_x` is the token."""

from numba import cuda

from colibri_kernels.common.layout import LANES, MAX_EXPERTS, WORK_FIRST, WORK_KIND, WORK_SLOT, WORK_TOKENS, WORK_WORDS
from colibri_kernels.cuda.native.instructions import ZERO, add, divide, fma, multiply, square_root, subtract, where_less
from colibri_kernels.cuda.native.language import Floats, Longs, Words, device, kernel
from colibri_kernels.cuda.native.maths import exp, lane, lane_sum, maximum, order_key, sigmoid, softplus
from colibri_kernels.cuda.native.memory import (
    at,
    block_x,
    block_y,
    floats_at,
    longs_at,
    shared_floats,
    shared_words,
    thread,
)
from colibri_kernels.cuda.tuning import ROW_THREADS

_MASKED = -3e38
_MAX_GROUPS = MAX_EXPERTS // 2


@device
def _key(score: float) -> int:
    return order_key(add(score, ZERO))  # the sum makes -0 equal to 0


@device
def _rank_of(keys: Words, count: int, index: int) -> int:
    """How many come before this one. Whatever the scores hold, the ranks are distinct."""
    rank = 0
    for other in range(count):
        rank += keys[other] + (other < index) > keys[index]
    return rank


@device
def _choose(keys: Words, experts: int, top_k: int, chosen: Longs) -> None:
    cuda.syncthreads()
    for expert in range(thread(), experts, ROW_THREADS):
        rank = _rank_of(keys, experts, expert)
        if rank < top_k:
            chosen[rank] = expert
    cuda.syncthreads()


@kernel
def route_softmax(
    logits: Floats, width: int, experts: int, top_k: int, renormalise: int, all_chosen: Longs, weights: Floats
) -> None:
    keys = shared_words(MAX_EXPERTS)
    scores = at(logits, block_x() * width)
    chosen = at(all_chosen, block_x() * top_k)
    for expert in range(thread(), experts, ROW_THREADS):
        keys[expert] = _key(scores[expert])
    _choose(keys, experts, top_k, chosen)
    best = scores[chosen[0]]
    total = ZERO
    if renormalise:
        for rank in range(top_k):
            total = add(total, exp(subtract(scores[chosen[rank]], best)))
    else:
        for expert in range(lane(), experts, LANES):
            total = add(total, exp(subtract(scores[expert], best)))
        total = lane_sum(total)
    for rank in range(thread(), top_k, ROW_THREADS):
        weights[block_x() * top_k + rank] = divide(exp(subtract(scores[chosen[rank]], best)), total)


@device
def _mask_weak_groups(biased: Floats, groups: int, size: int, kept: int) -> None:
    """A group is as strong as its two best experts together."""
    keys = shared_words(_MAX_GROUPS)
    cuda.syncthreads()
    for group in range(thread(), groups, ROW_THREADS):
        best = second = add(_MASKED, ZERO)
        for expert in range(group * size, (group + 1) * size):
            second = where_less(best, biased[expert], best, maximum(biased[expert], second))
            best = maximum(biased[expert], best)
        keys[group] = _key(add(best, second))
    cuda.syncthreads()
    for group in range(thread(), groups, ROW_THREADS):
        if _rank_of(keys, groups, group) >= kept:
            for expert in range(group * size, (group + 1) * size):
                biased[expert] = _MASKED
    cuda.syncthreads()


@kernel
def route_sigmoid(
    logits: Floats,
    width: int,
    bias: Floats,
    experts: int,
    groups: int,
    group_size: int,
    kept_groups: int,
    top_k: int,
    renormalise: int,
    all_chosen: Longs,
    weights: Floats,
) -> None:
    biased = shared_floats(MAX_EXPERTS)
    keys = shared_words(MAX_EXPERTS)
    scores = at(logits, block_x() * width)
    chosen = at(all_chosen, block_x() * top_k)
    for expert in range(thread(), experts, ROW_THREADS):
        biased[expert] = add(sigmoid(scores[expert]), bias[expert])
    if kept_groups < groups:
        _mask_weak_groups(biased, groups, group_size, kept_groups)
    for expert in range(thread(), experts, ROW_THREADS):
        keys[expert] = _key(biased[expert])
    _choose(keys, experts, top_k, chosen)
    for rank in range(thread(), top_k, ROW_THREADS):
        total = add(1e-20, ZERO)
        for other in range(top_k):
            total = add(total, sigmoid(scores[chosen[other]]))
        weight = sigmoid(scores[chosen[rank]])
        weights[block_x() * top_k + rank] = divide(weight, total) if renormalise else weight


@kernel
def route_sqrt_softplus(
    logits: Floats,
    width: int,
    bias: Floats,
    experts: int,
    table: int,
    token_ids: Longs,
    top_k: int,
    all_chosen: Longs,
    weights: Floats,
) -> None:
    """`table` may be 0."""
    scores = shared_floats(MAX_EXPERTS)
    keys = shared_words(MAX_EXPERTS)
    chosen = at(all_chosen, block_x() * top_k)
    for expert in range(thread(), experts, ROW_THREADS):
        scores[expert] = square_root(softplus(logits[block_x() * width + expert]))
        keys[expert] = _key(add(scores[expert], bias[expert]))
    if table:
        for rank in range(thread(), top_k, ROW_THREADS):
            chosen[rank] = longs_at(table)[token_ids[block_x()] * top_k + rank]
        cuda.syncthreads()
    else:
        _choose(keys, experts, top_k, chosen)
    for rank in range(thread(), top_k, ROW_THREADS):
        total = add(1e-20, ZERO)
        for other in range(top_k):
            total = add(total, scores[chosen[other]])
        weights[block_x() * top_k + rank] = divide(scores[chosen[rank]], total)


@kernel
def scale_weights(scales: Floats, top_k: int, chosen: Longs, weights: Floats) -> None:
    for index in range(block_x() * top_k + thread(), (block_x() + 1) * top_k, ROW_THREADS):
        weights[index] = multiply(weights[index], scales[chosen[index]])


@kernel
def list_work(
    chosen: Longs,
    top_k: int,
    slots: Longs,
    kinds: Longs,
    outputs: int,
    output_bytes: int,
    work: Longs,
    x_rows: Longs,
    sources: Longs,
    reported: Longs,
) -> None:
    """With every expert in VRAM, the CPU isn't asked: each assignment is a work item. `reported` gets the routing."""
    for index in range(block_x() * top_k + thread(), (block_x() + 1) * top_k, ROW_THREADS):
        item = at(work, index * WORK_WORDS)
        item[WORK_SLOT] = slots[chosen[index]]
        item[WORK_KIND] = kinds[chosen[index]]
        item[WORK_FIRST] = index
        item[WORK_TOKENS] = 1
        x_rows[index] = block_x()
        sources[index] = outputs + index * output_bytes
        reported[index] = chosen[index]


@kernel
def combine(sources: Longs, weights: Floats, top_k: int, scale: float, total: Floats, width: int) -> None:
    """`sources` has the address of each assignment's output: in VRAM, or in RAM if the CPU computed it."""
    column = block_y() * ROW_THREADS + thread()
    if column < width:
        mixed = ZERO
        for index in range(block_x() * top_k, (block_x() + 1) * top_k):
            mixed = fma(weights[index], floats_at(sources[index])[column], mixed)
        total[block_x() * width + column] = fma(mixed, scale, total[block_x() * width + column])


@kernel
def add_expert_biases(
    biases: Floats, chosen: Longs, weights: Floats, top_k: int, scale: float, total: Floats, width: int
) -> None:
    column = block_y() * ROW_THREADS + thread()
    if column < width:
        mixed = ZERO
        for index in range(block_x() * top_k, (block_x() + 1) * top_k):
            mixed = fma(weights[index], biases[chosen[index] * width + column], mixed)
        total[block_x() * width + column] = fma(mixed, scale, total[block_x() * width + column])
