"""The VRAM tier's policy, and what happens with no GPU. `tests/gpu` has the rest."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.experts.gpu.autotune import RETRY_LAYERS, Autotuner
from colibrid.common.sizes import MIB
from colibrid.policy.heat import History
from colibrid.policy.placement import EvictionLevel, Placement
from colibrid.policy.promotion import MARGIN, VramExpertCache, VramPlacement
from colibrid.policy.slabs import ExpertCache
from tests.daemon.test_placement import Ledger

VRAM_SLAB_BYTES, NO_GPU = 4 * MIB, {"CUDA_VISIBLE_DEVICES": ""}


def cache_in(promotion, sizes):
    cache = VramExpertCache(ExpertCache(1, [size or MIB for size in sizes], 1), sizes, VRAM_SLAB_BYTES)
    cache.ram_cache.users = 1
    promotion.admit(cache)
    return cache


def settle(promotion):
    """The number of moves."""
    for moves in range(500):
        if not promotion.promote():
            return moves
        promotion.audit()
    pytest.fail("experts chase each other in and out")


@given(st.data())
def test_it_settles_on_the_hottest_whatever_the_sizes_and_the_history(data):
    promotion, random = (
        VramPlacement(3 * VRAM_SLAB_BYTES, Ledger()),
        np.random.default_rng(data.draw(st.integers(0, 999))),
    )
    sizes = st.lists(st.sampled_from([0, MIB // 2, MIB, 3 * MIB]), min_size=4, max_size=24).filter(any)
    caches = [cache_in(promotion, each) for each in data.draw(st.lists(sizes, min_size=1, max_size=3))]
    for _ in range(4):
        for cache in caches:
            cache.heat.restore(History(random.random(len(cache.slots)) ** 4, 100))
            cache.ram_cache.users, cache.ram_cache.steady_activity = data.draw(st.integers(0, 1)), random.random()
        settle(promotion)
        for cache in caches:
            rates, is_in = cache.heat.steady_rates(), cache.slots >= 0
            assert not is_in[~cache.is_eligible].any()
            for size in set(cache.slot_bytes):
                is_out = (cache.slot_bytes == size) & cache.is_eligible & ~is_in
                assert rates[is_out].max(initial=0) <= MARGIN * rates[(cache.slot_bytes == size) & is_in].min(initial=9)
        if any(cache.users and (cache.is_eligible & (cache.slots < 0)).any() for cache in caches):
            assert (
                promotion.used_bytes == sum(cache.used_bytes for cache in caches if cache.users) == 3 * VRAM_SLAB_BYTES
            )


def test_noise_moves_little_and_a_new_topic_moves_in():
    promotion, random = VramPlacement(8 * VRAM_SLAB_BYTES, Ledger()), np.random.default_rng(0)
    cache, moves = cache_in(promotion, [MIB] * 128), []
    for rates, tokens in ((0.97 ** np.arange(128), 200), (0.97 ** np.arange(128), 200), (1.03 ** np.arange(128), 1200)):
        moves.append(0)
        for _ in range(tokens):
            cache.heat.learn(1, random.choice(128, 8, replace=False, p=rates / rates.sum()).tolist(), [1] * 8)
            moves[-1] += settle(promotion)
    assert moves[1] < 0.02 * 200 * 8
    assert (cache.slots[-16:] >= 0).all()


def test_two_models_that_take_turns_share_it_without_swapping():
    promotion, placement, random = (
        VramPlacement(16 * VRAM_SLAB_BYTES, Ledger()),
        Placement(1 << 30, Ledger()),
        np.random.default_rng(0),
    )
    caches, rates, moves = [cache_in(promotion, [MIB] * 256) for _ in range(2)], 0.99 ** np.arange(256), []
    for cache in caches:
        cache.heat.restore(History(8 * rates / rates.sum(), 2048))
        placement.admit(cache.ram_cache)
    for token in range(8 * 64):
        chosen = random.choice(256, 8, replace=False, p=rates / rates.sum()).tolist()
        placement.learn(caches[token // 64 % 2].ram_cache, 1, chosen, [1] * 8)
        moves.append(settle(promotion))
    assert sum(moves[1:]) < 16


def test_a_copy_of_what_is_in_vram_leaves_ram_first_unless_a_client_has_no_gpu():
    ledger, cache = Ledger(), ExpertCache(1, [2 * MIB] * 4, 1)
    placement, cache.users = Placement(6 * MIB, ledger), 1
    cache.heat.restore(History(np.array([0.9, 0.5, 0.3, 0.1]), 100))
    placement.admit(cache)
    assert [placement.place(cache, expert, EvictionLevel.FREE_MEMORY) for expert in range(3)] == [True, True, False]
    cache.is_in_vram[0], cache.users_without_vram = True, 1
    placement.pin()
    assert not placement.place(cache, 2, EvictionLevel.FREE_MEMORY)
    cache.users_without_vram = 0
    placement.pin()
    assert placement.place(cache, 2, EvictionLevel.FREE_MEMORY)
    assert ledger.evicted == [0]


def test_a_long_prompt_goes_the_way_that_measures_faster():
    autotuner = Autotuner()
    for costs in ({True: 1.0, False: 3.0}, {True: 9.0, False: 3.0}, {True: 0.1, False: 3.0}):
        ways = []
        for _ in range(6 * RETRY_LAYERS):
            ways.append(autotuner.should_stream())
            autotuner.note(ways[-1], costs[ways[-1]] * 50, 50)
        assert ways[-RETRY_LAYERS:].count(min(costs, key=costs.get)) == RETRY_LAYERS - 1


def test_without_a_gpu_a_size_is_refused_and_auto_says_why(sandbox, small):
    refusal = sandbox.colibrid("serve", "--detach", "--vram=8G", env=NO_GPU, code=1).stderr
    assert "can't use 8.0 GiB of VRAM: " in refusal
    assert "is not a size" in sandbox.colibrid("serve", "--vram=lots", code=2).stderr
    assert "holds nothing" in sandbox.colibrid("serve", "--vram=8", code=1).stderr
    (sandbox.home / "config.toml").write_text('vram = "auto"\n')
    assert "It has no VRAM, since " in sandbox.colibrid("serve", "--detach", env=NO_GPU).stderr
    assert "VRAM is not used: " in sandbox.colibrid("status").stdout
    assert sandbox.status()["vram"]["budget_bytes"] == 0
    assert "none is usable" in sandbox.colibrid("doctor", env=NO_GPU).stdout
    assert len(sandbox.answer(small, "Hi", "--max-tokens=3", "--ignore-eos")["token_ids"]) == 3


def test_plan_counts_the_experts_that_vram_would_hold(sandbox, wide):
    arguments = ("plan", wide, "--ram=64M", "--vram=2M")
    assert (
        "0 of 16 experts fit in 2.0 MiB. All stay in RAM: there is no GPU kernel for f32"
        in sandbox.colibrid(*arguments).stdout
    )
    plan = json.loads(sandbox.colibrid(*arguments, "--quant=int8", "--json").stdout)
    assert (plan["experts"]["vram"], plan["experts"]["ram"]) == (
        2 * MIB // plan["expert_bytes"],
        16 - plan["experts"]["vram"],
    )
