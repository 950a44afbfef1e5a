"""The pure policy, driven by random histories."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from colibrid.common.sizes import MIB
from colibrid.policy.heat import History
from colibrid.policy.placement import PINNED_SHARE, Placement, Reach
from colibrid.policy.slabs import HUGE_PAGE_BYTES, Shelf, slab_bytes_for
from colibrid.policy.striping import Pace, share_blocks

MODELS = [(1 * MIB, [900 * 1024] * 24), (5 * MIB, [3 * MIB] * 6 + [700 * 1024] * 6), (1, [4096] * 12)]


class Ledger:
    """Checks each decision as it is made."""

    def __init__(self):
        self.evicted = []

    def evict(self, shelf, expert):
        assert not shelf.holds[expert]
        self.evicted.append(expert)

    def free(self, shelf, offset, nbytes):
        assert offset % HUGE_PAGE_BYTES == nbytes % HUGE_PAGE_BYTES == 0
        placed = (expert for expert in range(len(shelf.slots)) if shelf.has_slot(expert))
        assert not [expert for expert in placed if offset <= shelf.offset(expert) < offset + nbytes]

    def drop(self, shelf):
        assert not shelf.users


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.placement, self.shelves = Placement(22 * MIB, Ledger()), {}

    def in_use(self):
        return [shelf for shelf in self.placement.shelves if shelf.users]

    def nothing_is_held(self):
        return not any(shelf.holds[:-2].any() for shelf in self.placement.shelves)

    @rule(model=st.integers(0, 2))
    def attach(self, model):
        if self.shelves.get(model) not in self.placement.shelves:
            self.shelves[model] = Shelf(*MODELS[model], layers=2)
            if not self.placement.admit(self.shelves[model]):
                assert not self.nothing_is_held()
        self.shelves[model].users = 1

    @precondition(in_use)
    @rule(data=st.data(), leave=st.booleans())
    def release(self, data, leave):
        shelf = data.draw(st.sampled_from(self.in_use()))
        shelf.holds[:-2] = 0
        shelf.users -= leave

    @precondition(in_use)
    @rule(data=st.data(), experts=st.sets(st.integers(0, 11), min_size=1), hold=st.booleans())
    def route(self, data, experts, hold):
        shelf = data.draw(st.sampled_from(self.in_use()))
        for expert in experts:
            if shelf.has_slot(expert) or self.placement.place(shelf, expert):
                shelf.holds[expert] += hold
            else:
                assert not self.nothing_is_held()
        self.placement.learn(shelf, 1, list(experts), [1] * len(experts))

    @precondition(in_use)
    @rule(data=st.data(), expert=st.integers(0, 11))
    def prefetch(self, data, expert):
        shelf = data.draw(st.sampled_from(self.in_use()))
        pinned = [(each, e) for each in self.in_use() for e in np.flatnonzero(each.is_pinned) if each.has_slot(e)]
        self.placement.expect(shelf, [expert])
        if not shelf.has_slot(expert):
            self.placement.place(shelf, expert, Reach.UNPINNED)
        assert all(each.has_slot(e) for each, e in pinned)

    @precondition(in_use)
    @rule(data=st.data())
    def rest(self, data):
        shelf = data.draw(st.sampled_from(self.in_use()))
        self.placement.empty(shelf)
        assert shelf.used_bytes == shelf.fixed_bytes or shelf.holds[:-2].any()

    @invariant()
    def slots_are_apart_and_within_the_budget(self):
        self.placement.audit()
        for model, shelf in self.shelves.items():
            sizes, end = MODELS[model][1], shelf.fixed_bytes
            for offset, size in sorted((shelf.offset(e), size) for e, size in enumerate(sizes) if shelf.has_slot(e)):
                assert end <= offset <= shelf.end - size
                end = offset + size


TestHistories = Histories.TestCase


@given(pages=st.integers(1, 20_000))
def test_a_slab_wastes_little(pages):
    slab = slab_bytes_for(pages * 4096)
    assert slab % HUGE_PAGE_BYTES == 0
    assert slab // (pages * 4096) * pages * 4096 >= slab * 15 / 16


class Cache:
    """One model of equal experts. A trace has a list of experts for each layer of each token."""

    def __init__(self, slots, layers=1, per_layer=16, history=None):
        self.placement = Placement((1 + slots) * 2 * MIB, Ledger())
        self.shelf = Shelf(1, [2 * MIB] * layers * per_layer, layers)
        self.shelf.users = 1
        if history:
            self.shelf.heat.recall(history)
        self.placement.admit(self.shelf)

    def use(self, experts, tokens=1):
        self.placement.learn(self.shelf, tokens, experts, [max(1, 2 * tokens // len(experts))] * len(experts))
        return sum(not self.shelf.has_slot(each) and self.placement.place(self.shelf, each) for each in experts)


def test_a_cycle_longer_than_the_cache_still_hits():
    cache = Cache(slots=5, layers=8, per_layer=1)
    assert [sum(cache.use([layer]) for layer in range(8)) for _ in range(50)][-1] <= 4  # LRU would miss all 8


def test_favourites_outlast_passers_by_until_the_topic_changes():
    cache = Cache(slots=4)
    misses = [cache.use(experts) for experts in [[0, 1, 2, 6 + n % 10] for n in range(200)] + [[3, 4, 5]] * 60]
    assert (max(misses[10:200]), misses[-1]) == (1, 0)


def test_an_old_history_takes_its_share_and_then_lapses():
    cache = Cache(slots=8, history=History(np.repeat([0.9, 0.0], 8), tokens=1e9))
    for expert in range(8):
        cache.placement.place(cache.shelf, expert)
    assert cache.shelf.is_pinned.sum() == 8 * PINNED_SHARE
    misses = [cache.use(list(range(8, 16))) for _ in range(64)]
    assert misses[-1] == 0
    assert not cache.shelf.is_pinned[:8].any()


def test_a_long_prefill_leaves_the_conversations_experts_in_place():
    cache, talk = Cache(slots=16, layers=4), [[16 * layer, 16 * layer + 1] for layer in range(4)]
    for experts in talk * 40:
        cache.use(experts)
    for layer in range(4):
        cache.use(list(range(16 * layer, 16 * layer + 16)), tokens=20_000)
    assert sum(map(cache.use, talk)) == 0


@given(
    blocks=st.integers(1, 40),
    drives=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 50)), min_size=1, max_size=4),
)
def test_no_block_would_finish_sooner_on_another_drive(blocks, drives):
    shares = share_blocks(blocks, *zip(*drives, strict=True))
    ends = [(backlog + share) / rate for (backlog, rate), share in zip(drives, shares, strict=True) if share]
    assert sum(shares) == blocks
    assert all(max(ends) <= (backlog + share + 1) / rate for (backlog, rate), share in zip(drives, shares, strict=True))


def test_a_pace_follows_a_drive_that_speeds_up():
    pace = Pace()
    for tick in range(100):
        pace.add(1, 0.1, now=tick / 10)
    assert round(pace.rate) == 10
    pace.add(1, 0.001, now=20)
    assert pace.rate > 990
