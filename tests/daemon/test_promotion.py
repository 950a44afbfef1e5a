"""The VRAM tier's policy, and what happens with no GPU. `tests/gpu` has the rest."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.experts.gpu.race import RETRY_LAYERS, Race
from colibrid.common.sizes import MIB
from colibrid.policy.heat import History
from colibrid.policy.placement import Placement, Reach
from colibrid.policy.promotion import MARGIN, Promotion, VramShelf
from colibrid.policy.slabs import Shelf
from tests.daemon.test_placement import Ledger

BAY_BYTES, NO_GPU = 4 * MIB, {"CUDA_VISIBLE_DEVICES": ""}


def shelf_in(promotion, sizes):
    shelf = VramShelf(Shelf(1, [size or MIB for size in sizes], 1), sizes, BAY_BYTES)
    shelf.home.users = 1
    promotion.admit(shelf)
    return shelf


def settle(promotion):
    """The number of moves."""
    for moves in range(500):
        if not promotion.promote():
            return moves
        promotion.audit()
    pytest.fail("experts chase each other in and out")


@given(st.data())
def test_it_settles_on_the_hottest_whatever_the_sizes_and_the_history(data):
    promotion, random = Promotion(3 * BAY_BYTES, Ledger()), np.random.default_rng(data.draw(st.integers(0, 999)))
    sizes = st.lists(st.sampled_from([0, MIB // 2, MIB, 3 * MIB]), min_size=4, max_size=24).filter(any)
    shelves = [shelf_in(promotion, each) for each in data.draw(st.lists(sizes, min_size=1, max_size=3))]
    for _ in range(4):
        for shelf in shelves:
            shelf.heat.recall(History(random.random(len(shelf.slots)) ** 4, 100))
            shelf.home.users, shelf.home.steady_activity = data.draw(st.integers(0, 1)), random.random()
        settle(promotion)
        for shelf in shelves:
            rates, is_in = shelf.heat.steady_rates(), shelf.slots >= 0
            assert not is_in[~shelf.may_come].any()
            for size in set(shelf.slot_bytes):
                is_out = (shelf.slot_bytes == size) & shelf.may_come & ~is_in
                assert rates[is_out].max(initial=0) <= MARGIN * rates[(shelf.slot_bytes == size) & is_in].min(initial=9)
        if any(shelf.users and (shelf.may_come & (shelf.slots < 0)).any() for shelf in shelves):
            assert promotion.used_bytes == sum(shelf.used_bytes for shelf in shelves if shelf.users) == 3 * BAY_BYTES


def test_noise_moves_little_and_a_new_topic_moves_in():
    promotion, random = Promotion(8 * BAY_BYTES, Ledger()), np.random.default_rng(0)
    shelf, moves = shelf_in(promotion, [MIB] * 128), []
    for rates, tokens in ((0.97 ** np.arange(128), 200), (0.97 ** np.arange(128), 200), (1.03 ** np.arange(128), 1200)):
        moves.append(0)
        for _ in range(tokens):
            shelf.heat.learn(1, random.choice(128, 8, replace=False, p=rates / rates.sum()).tolist(), [1] * 8)
            moves[-1] += settle(promotion)
    assert moves[1] < 0.02 * 200 * 8
    assert (shelf.slots[-16:] >= 0).all()


def test_two_models_that_take_turns_share_it_without_swapping():
    promotion, placement, random = (
        Promotion(16 * BAY_BYTES, Ledger()),
        Placement(1 << 30, Ledger()),
        np.random.default_rng(0),
    )
    shelves, rates, moves = [shelf_in(promotion, [MIB] * 256) for _ in range(2)], 0.99 ** np.arange(256), []
    for shelf in shelves:
        shelf.heat.recall(History(8 * rates / rates.sum(), 2048))
        placement.admit(shelf.home)
    for token in range(8 * 64):
        chosen = random.choice(256, 8, replace=False, p=rates / rates.sum()).tolist()
        placement.learn(shelves[token // 64 % 2].home, 1, chosen, [1] * 8)
        moves.append(settle(promotion))
    assert sum(moves[1:]) < 16


def test_a_copy_of_what_is_in_vram_leaves_ram_first_unless_a_client_has_no_gpu():
    ledger, shelf = Ledger(), Shelf(1, [2 * MIB] * 4, 1)
    placement, shelf.users = Placement(6 * MIB, ledger), 1
    shelf.heat.recall(History(np.array([0.9, 0.5, 0.3, 0.1]), 100))
    placement.admit(shelf)
    assert [placement.place(shelf, expert, Reach.FREE_MEMORY) for expert in range(3)] == [True, True, False]
    shelf.is_in_vram[0], shelf.users_without_vram = True, 1
    placement.pin()
    assert not placement.place(shelf, 2, Reach.FREE_MEMORY)
    shelf.users_without_vram = 0
    placement.pin()
    assert placement.place(shelf, 2, Reach.FREE_MEMORY)
    assert ledger.evicted == [0]


def test_a_long_prompt_goes_the_way_that_measures_faster():
    race = Race()
    for costs in ({True: 1.0, False: 3.0}, {True: 9.0, False: 3.0}, {True: 0.1, False: 3.0}):
        ways = []
        for _ in range(6 * RETRY_LAYERS):
            ways.append(race.should_carry())
            race.note(ways[-1], costs[ways[-1]] * 50, 50)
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
