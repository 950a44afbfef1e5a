"""The eviction policy on Granite's recorded routing, beside LRU, LFU and Belady's optimum. No clock is involved.

The policy's constants were chosen on other prompts than these.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from benchmarks.setting import Setting, verdict
from colibri_client.engine.runner import Runner
from colibri_client.experts.routing_counts import REPORT_TOKENS
from colibri_client.generation.options import choose_options
from colibri_client.generation.sampling import sample
from colibri_client.runtime.batch import Chunk
from colibrid.common.terminal import say
from colibrid.policy.heat import History
from colibrid.policy.placement import EvictionLevel, Placement
from colibrid.policy.promotion import VramExpertCache, VramPlacement
from colibrid.policy.slabs import HUGE_PAGE_BYTES, ExpertCache

PROMPTS = (
    "Write a Python class for a priority queue, with docstrings.",
    "How do tides work, and why are there two a day?",
    "Escribe una carta a un amigo sobre un viaje en tren.",
    "Which SQL indexes would speed up a search by customer and date? Show the statements.",
    "Summarise the arguments for and against a four-day week.",
    "请解释一下什么是机器学习，并举几个例子。",  # noqa: RUF001
    "Prove that the square root of two is irrational.",
    "Invent a fable about a fox who keeps bees.",
    "What does a tenant's lease usually say about deposits?",
    "Plan three days in Lisbon for a family with small children.",
    "Why does this C code crash? char *p; strcpy(p, name);",
    "Explique la photosynthèse à un lycéen.",
)
SYSTEM = "You are a helpful assistant."  # the template's own holds today's date, which would change the routing daily
ANSWER_TOKENS, LAYERS, EXPERTS = 128, 24, 768
# The most misses allowed, against the better of LRU and LFU. Under 1 means fewer.
TARGETS = {0.125: 1.0, 0.25: 1.05, 0.5: 1.0, 0.75: 1.0}
SPLIT = 16  # for 512 experts in a layer
SPLIT_TARGETS = {0.03125: 1.0, 0.125: 1.0, 0.25: 1.0, 0.5: 1.0}
FIRST_TOKENS = 8
RESTART_TARGET = 0.7


class Step(NamedTuple):
    """One layer of one forward pass."""

    tokens: int
    experts: list[int]
    counts: list[int]


def steps_of(tokens: int, counts: np.ndarray) -> list[Step]:
    layers = (numbers[counts[numbers] > 0] for numbers in np.arange(EXPERTS).reshape(LAYERS, -1))
    return [Step(tokens, chosen.tolist(), counts[chosen].tolist()) for chosen in layers]


def record(threads: int) -> Iterator[list[Step]]:
    with closing(Runner("granite", None, None, threads, None)) as runner:
        for seed, prompt in enumerate(PROMPTS):
            options = choose_options({}, {"seed": seed})
            sequence = runner.engine.new_sequence()
            steps = []
            tokens = runner.template.encode(
                [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
            )
            while len(steps) <= ANSWER_TOKENS * LAYERS and tokens[-1] not in runner.tokenizer.end_tokens:
                logits = runner.engine.forward([Chunk(sequence, tokens, 1)])
                steps += steps_of(len(tokens), runner.engine.misses.routing_counts.counts)
                tokens = [sample(logits[0], options, len(sequence.tokens))]
            yield steps


def split_experts(steps: list[Step]) -> list[Step]:
    """The decoded tokens, as if each expert were SPLIT smaller ones.

    A random router picks one of them from the layer's real routing, so tokens that were routed alike still are.
    """
    router = np.random.default_rng(0).standard_normal((EXPERTS, EXPERTS, SPLIT), np.float32)
    split = []
    for step in steps:
        if step.tokens == 1:
            parts = router[np.ix_(step.experts, step.experts)].sum(axis=0).argmax(axis=1)
            split.append(step._replace(experts=(np.multiply(step.experts, SPLIT) + parts).tolist()))
    return split


class NoMemory:
    def evict(self, cache: ExpertCache, expert: int) -> None: ...
    def free(self, cache: ExpertCache, offset: int, nbytes: int) -> None: ...
    def drop(self, cache: ExpertCache) -> None: ...


def ours(
    steps: list[Step], slots: int, history: History | None = None, experts: int = EXPERTS
) -> tuple[np.ndarray, History]:
    """Each step's misses under the daemon's own policy, without prefetch, and what it learned."""
    placement = Placement((1 + slots) * HUGE_PAGE_BYTES, NoMemory())
    cache = ExpertCache(1, [HUGE_PAGE_BYTES] * experts, LAYERS)
    cache.users = 1
    if history:
        cache.heat.restore(history)
    placement.admit(cache)
    for expert in cache.heat.hottest().tolist():
        placement.place(cache, expert, EvictionLevel.FREE_MEMORY)
    misses = []
    for step in steps:
        placement.learn(cache, *step)
        cache.leases[step.experts] += 1
        misses.append(sum(not cache.has_slot(expert) and placement.place(cache, expert) for expert in step.experts))
        cache.leases[step.experts] -= 1
    return np.array(misses), cache.heat.history


def _replay(steps: list[Step], slots: int, experts: int, update: Callable[[np.ndarray, int, Step], None]) -> np.ndarray:
    """The expert with the lowest score goes, but none that the layer is using."""
    scores = np.zeros(experts)
    is_cached = np.zeros(experts, bool)
    misses = []
    for time, step in enumerate(steps):
        update(scores, time, step)
        misses.append(len(step.experts) - is_cached[step.experts].sum())
        is_cached[step.experts] = False
        others = np.flatnonzero(is_cached)
        if (excess := len(others) + len(step.experts) - slots) > 0:
            is_cached[others[np.argpartition(scores[others], excess - 1)[:excess]]] = False
        is_cached[step.experts] = True
    return np.array(misses)


def rivals(steps: list[Step], slots: int, experts: int) -> dict[str, np.ndarray]:
    next_uses = []
    upcoming = np.full(experts, len(steps))
    for time in reversed(range(len(steps))):
        next_uses.append(upcoming[steps[time].experts])
        upcoming[steps[time].experts] = time

    def lru(scores: np.ndarray, time: int, step: Step) -> None:
        scores[step.experts] = time

    def lfu(scores: np.ndarray, time: int, step: Step) -> None:  # counts outlast eviction, and recency breaks ties
        scores[step.experts] = np.floor(scores[step.experts]) + step.counts + time / len(steps)

    def belady(scores: np.ndarray, time: int, step: Step) -> None:
        scores[step.experts] = -next_uses[-1 - time]

    return {
        name: _replay(steps, slots, experts, each) for name, each in (("LRU", lru), ("LFU", lfu), ("Belady", belady))
    }


def _steady(steps: list[Step], experts: int, targets: dict[float, float]) -> Iterator[bool]:
    is_decode = np.array([step.tokens == 1 for step in steps])
    uses = sum(len(step.experts) for step in steps if step.tokens == 1)
    print(f"Miss rates over {is_decode.sum() // LAYERS} decoded tokens, with {experts // LAYERS} experts in a layer")
    for share, target in targets.items():
        slots = round(share * experts)
        misses = {"ours": ours(steps, slots, experts=experts)[0]} | rivals(steps, slots, experts)
        rates = {name: each[is_decode].sum() / uses for name, each in misses.items()}
        ratio = rates["ours"] / min(rates["LRU"], rates["LFU"])
        listed = ", ".join(f"{name} {rate:.3f}" for name, rate in rates.items())
        print(
            f"{share:5.1%} cached: {listed}; {ratio:.2f} of the better rival, target {target} {verdict(ratio < target)}"
        )
        yield ratio < target


def _restart(conversations: list[list[Step]]) -> Iterator[bool]:
    """Half of the conversations make the history. Each of the others then meets a new daemon, with it and without."""
    half = len(conversations) // 2
    slots = EXPERTS // 2
    first = (1 + FIRST_TOKENS) * LAYERS
    _, history = ours([step for conversation in conversations[:half] for step in conversation], slots)
    print("After a restart with half of the experts fitting, misses with history as a share of those without")
    for title, skipped, span, target in (
        ("a prompt and 8 decoded tokens", 0, slice(first), RESTART_TARGET),
        ("those 8 tokens alone", 0, slice(LAYERS, first), None),
        ("8 decoded tokens with no prompt", LAYERS, slice(first - LAYERS), RESTART_TARGET),
        ("the rest of the answer", 0, slice(first, None), 1.0),
    ):
        cold, warm = (
            sum(ours(steps[skipped:], slots, known)[0][span].sum() for steps in conversations[half:])
            for known in (None, history)
        )
        print(f"{title}: {warm / cold:.2f}" + (f", target {target} {verdict(warm / cold <= target)}" if target else ""))
        yield not target or warm / cold <= target


def in_vram(steps: list[Step], slots: int) -> tuple[float, float]:
    """The share of decoded tokens' experts that are in VRAM, and the copies there for each token.

    As in a client with no misses in RAM, routing is reported after a prompt and every few tokens. Copies take no time.
    """
    placement = VramPlacement(slots * HUGE_PAGE_BYTES, NoMemory())
    in_ram = ExpertCache(1, [HUGE_PAGE_BYTES] * EXPERTS, LAYERS)
    in_ram.users = 1
    cache = VramExpertCache(in_ram, [HUGE_PAGE_BYTES] * EXPERTS, HUGE_PAGE_BYTES)
    placement.admit(cache)
    counts = np.zeros(EXPERTS, np.int64)
    hits = uses = decoded = unreported = 0
    copies = -slots  # the first filling doesn't count
    for first in range(0, len(steps), LAYERS):
        for step in steps[first : first + LAYERS]:
            counts[step.experts] += step.counts
            if step.tokens == 1:
                hits += np.count_nonzero(cache.slots[step.experts] >= 0)
                uses += len(step.experts)
        decoded += steps[first].tokens == 1
        unreported += steps[first].tokens
        if unreported >= REPORT_TOKENS:
            cache.heat.learn(unreported, counts.nonzero()[0].tolist(), counts[counts > 0].tolist())
            counts.fill(0)
            unreported = 0
            while placement.promote():
                copies += 1
    return hits / uses, copies / decoded


def _vram(steps: list[Step]) -> None:
    for share in TARGETS:
        hit_rate, copies = in_vram(steps, round(share * EXPERTS))
        print(f"{share:5.1%} in VRAM: {hit_rate:.3f} hit, with {copies:.1f} copies for each token")


def run(setting: Setting) -> bool:
    say("Recording Granite's routing")
    conversations = list(record(setting.threads))
    steps = [step for conversation in conversations for step in conversation]
    _vram(steps)
    results = [*_steady(steps, EXPERTS, TARGETS), *_steady(split_experts(steps), SPLIT * EXPERTS, SPLIT_TARGETS)]
    return all([*results, *_restart(conversations)])
