"""The pure policy, driven by random histories."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from colibrid.common.sizes import MIB
from colibrid.policy.heat import Heat, History
from colibrid.policy.placement import PINNED_SHARE, EvictionLevel, Placement
from colibrid.policy.slabs import HUGE_PAGE_BYTES, ExpertCache, slab_bytes_for
from colibrid.policy.striping import Throughput, share_blocks

MODELS = [(1 * MIB, [900 * 1024] * 24), (5 * MIB, [3 * MIB] * 6 + [700 * 1024] * 6), (1, [4096] * 12)]


class Ledger:
    """Checks each decision as it is made."""

    def __init__(self):
        self.evicted = []

    def evict(self, cache, expert):
        assert not cache.leases[expert]
        self.evicted.append(expert)

    def free(self, cache, offset, nbytes):
        assert offset % HUGE_PAGE_BYTES == nbytes % HUGE_PAGE_BYTES == 0
        placed = (expert for expert in range(len(cache.slots)) if cache.has_slot(expert))
        assert not [expert for expert in placed if offset <= cache.offset(expert) < offset + nbytes]

    def drop(self, cache):
        assert not cache.users


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.placement, self.caches = Placement(22 * MIB, Ledger()), {}

    def in_use(self):
        return [cache for cache in self.placement.caches if cache.users]

    def nothing_is_held(self):
        return not any(cache.leases[:-2].any() for cache in self.placement.caches)

    @rule(model=st.integers(0, 2))
    def attach(self, model):
        if self.caches.get(model) not in self.placement.caches:
            self.caches[model] = ExpertCache(*MODELS[model], layers=2)
            if not self.placement.admit(self.caches[model]):
                assert not self.nothing_is_held()
        self.caches[model].users = 1

    @precondition(in_use)
    @rule(data=st.data(), leave=st.booleans())
    def release(self, data, leave):
        cache = data.draw(st.sampled_from(self.in_use()))
        cache.leases[:-2] = 0
        cache.users -= leave

    @precondition(in_use)
    @rule(data=st.data(), experts=st.sets(st.integers(0, 11), min_size=1), lease=st.booleans())
    def route(self, data, experts, lease):
        cache = data.draw(st.sampled_from(self.in_use()))
        for expert in experts:
            if cache.has_slot(expert) or self.placement.place(cache, expert):
                cache.leases[expert] += lease
            else:
                assert not self.nothing_is_held()
        self.placement.learn(cache, 1, list(experts), [1] * len(experts))

    @precondition(in_use)
    @rule(data=st.data(), expert=st.integers(0, 11))
    def prefetch(self, data, expert):
        cache = data.draw(st.sampled_from(self.in_use()))
        pinned = [(each, e) for each in self.in_use() for e in np.flatnonzero(each.is_pinned) if each.has_slot(e)]
        self.placement.mark_predicted(cache, [expert])
        if not cache.has_slot(expert):
            self.placement.place(cache, expert, EvictionLevel.UNPINNED)
        assert all(each.has_slot(e) for each, e in pinned)

    @precondition(in_use)
    @rule(data=st.data())
    def unload_idle(self, data):
        cache = data.draw(st.sampled_from(self.in_use()))
        self.placement.empty(cache)
        assert cache.used_bytes == cache.fixed_bytes or cache.leases[:-2].any()

    @invariant()
    def slots_are_apart_and_within_the_budget(self):
        self.placement.audit()
        for model, cache in self.caches.items():
            sizes, end = MODELS[model][1], cache.fixed_bytes
            for offset, size in sorted((cache.offset(e), size) for e, size in enumerate(sizes) if cache.has_slot(e)):
                assert end <= offset <= cache.end - size
                end = offset + size


TestHistories = Histories.TestCase


@given(pages=st.integers(1, 20_000))
def test_a_slab_wastes_little(pages):
    slab = slab_bytes_for(pages * 4096)
    assert slab % HUGE_PAGE_BYTES == 0
    assert slab // (pages * 4096) * pages * 4096 >= slab * 15 / 16


class Replay:
    """One model of equal experts. A trace has a list of experts for each layer of each token."""

    def __init__(self, slots, layers=1, per_layer=16, history=None):
        self.placement = Placement((1 + slots) * 2 * MIB, Ledger())
        self.cache = ExpertCache(1, [2 * MIB] * layers * per_layer, layers)
        self.cache.users = 1
        if history:
            self.cache.heat.restore(history)
        self.placement.admit(self.cache)

    def use(self, experts, tokens=1):
        self.placement.learn(self.cache, tokens, experts, [max(1, 2 * tokens // len(experts))] * len(experts))
        return sum(not self.cache.has_slot(each) and self.placement.place(self.cache, each) for each in experts)


def test_a_cycle_longer_than_the_cache_still_hits():
    replay = Replay(slots=5, layers=8, per_layer=1)
    assert [sum(replay.use([layer]) for layer in range(8)) for _ in range(50)][-1] <= 4  # LRU would miss all 8


def test_favourites_outlast_passers_by_until_the_topic_changes():
    replay = Replay(slots=4)
    misses = [replay.use(experts) for experts in [[0, 1, 2, 6 + n % 10] for n in range(200)] + [[3, 4, 5]] * 60]
    assert (max(misses[10:200]), misses[-1]) == (1, 0)


def test_an_old_history_takes_its_share_and_then_lapses():
    replay = Replay(slots=8, history=History(np.repeat([0.9, 0.0], 8), tokens=1e9))
    for expert in range(8):
        replay.placement.place(replay.cache, expert)
    assert replay.cache.is_pinned.sum() == 8 * PINNED_SHARE
    misses = [replay.use(list(range(8, 16))) for _ in range(64)]
    assert misses[-1] == 0
    assert not replay.cache.is_pinned[:8].any()


def test_a_long_prefill_leaves_the_conversations_experts_in_place():
    replay, talk = Replay(slots=16, layers=4), [[16 * layer, 16 * layer + 1] for layer in range(4)]
    for experts in talk * 40:
        replay.use(experts)
    for layer in range(4):
        replay.use(list(range(16 * layer, 16 * layer + 16)), tokens=20_000)
    assert sum(map(replay.use, talk)) == 0


@given(
    blocks=st.integers(1, 40),
    drives=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 50)), min_size=1, max_size=4),
)
def test_no_block_would_finish_sooner_on_another_drive(blocks, drives):
    shares = share_blocks(blocks, *zip(*drives, strict=True))
    ends = [(backlog + share) / rate for (backlog, rate), share in zip(drives, shares, strict=True) if share]
    assert sum(shares) == blocks
    assert all(max(ends) <= (backlog + share + 1) / rate for (backlog, rate), share in zip(drives, shares, strict=True))


def test_throughput_follows_a_drive_that_speeds_up():
    throughput = Throughput()
    for tick in range(100):
        throughput.add(1, 0.1, now=tick / 10)
    assert round(throughput.rate) == 10
    throughput.add(1, 0.001, now=20)
    assert throughput.rate > 990


def test_an_expert_that_is_wanted_again_loses_its_place_among_the_next_victims():
    replay = Replay(slots=96, per_layer=2048)
    for expert in range(97):
        replay.use([expert])
    replay.use([1])
    replay.placement.mark_predicted(replay.cache, [2])
    for expert in (100, 101):
        replay.placement.place(replay.cache, expert)
    assert replay.placement._memory.evicted == [0, 3, 4]


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 7), min_size=1, max_size=4)), max_size=30))
def test_a_token_is_learned_like_a_batch_of_one(reports):
    quick, general = Heat(3, 24), Heat(3, 24)
    for layer, chosen in reports:
        experts = [8 * layer + each for each in chosen]
        quick._learn_token(layer, experts, [1] * len(experts))
        general._learn_batch(slice(layer, layer + 1), 1, experts, [1] * len(experts))
    np.testing.assert_allclose(quick.reuse_scores(), general.reuse_scores())
    np.testing.assert_allclose(quick.history.rates, general.history.rates, atol=1e-12)
