"""The pure policy, driven by random histories."""

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from colibrid.policy.placement import Placement
from colibrid.policy.slabs import HUGE_PAGE_BYTES, Shelf, slab_bytes_for
from colibrid.sizes import MIB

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
        return not any(shelf.holds.any() for shelf in self.placement.shelves)

    @rule(model=st.integers(0, 2))
    def attach(self, model):
        if self.shelves.get(model) not in self.placement.shelves:
            self.shelves[model] = Shelf(*MODELS[model])
            if not self.placement.admit(self.shelves[model]):
                assert not self.nothing_is_held()
        self.shelves[model].users = 1

    @precondition(in_use)
    @rule(data=st.data(), leave=st.booleans())
    def release(self, data, leave):
        shelf = data.draw(st.sampled_from(self.in_use()))
        shelf.holds.fill(0)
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


def replay(trace, slots):
    placement, shelf, misses = Placement((1 + slots) * 2 * MIB, Ledger()), Shelf(1, [2 * MIB] * 16), []
    shelf.users = 1
    placement.admit(shelf)
    for experts in trace:
        misses.append(sum(not shelf.has_slot(expert) and placement.place(shelf, expert) for expert in experts))
        placement.learn(shelf, 1, experts, [1] * len(experts))
    return misses


def test_a_cycle_longer_than_the_cache_still_hits():
    assert replay([list(range(8))] * 50, slots=5)[-1] <= 5  # least-recently-used would miss all 8


def test_favourites_outlast_passers_by_until_the_topic_changes():
    old, new = [[0, 1, 2, 6 + n % 10] for n in range(200)], [[3, 4, 5]] * 60
    misses = replay(old + new, slots=4)
    assert (max(misses[10:200]), misses[-1]) == (1, 0)
